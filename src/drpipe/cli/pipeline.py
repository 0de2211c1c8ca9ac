"""The commands that train, test and use models."""

from operator import itemgetter
from typing import Annotated, Any

from typer import Option, Typer

from drpipe import api
from drpipe.cli import options as o
from drpipe.cli import summaries
from drpipe.cli.output import print_note, print_result, show_progress

app = Typer()
DEMO_PATIENTS = 100


@app.command()
def demo(workspace: o.Workspace = None, json: o.Json = False) -> None:
    """Run the whole flow on a small synthetic data set."""
    from drpipe.engines.settings import get_state_directory
    from drpipe.grading.batch import predict_to_file
    from drpipe.imaging.synthetic import write_dataset
    from drpipe.workspace import create_workspace, resolve_workspace

    create_workspace(root := resolve_workspace(workspace))
    directory = get_state_directory(root).parent / "demo"
    print_note(f"Drawing {2 * DEMO_PATIENTS} synthetic fundus images in {directory}")
    write_dataset(data := directory / "synthetic", DEMO_PATIENTS)
    write_dataset(directory / "new", 5, first=DEMO_PATIENTS)
    with show_progress():
        summary = api.train(data, recipe="fast", name="demo", workspace=root, synthetic=True)
        predictor = api.load(f"demo:{summary['version']}", workspace=root)
        images, out = [str(directory / "new" / "images")], str(directory / "grades.csv")
        summary["predicted"] = predict_to_file(predictor, images, out, explain=True, force=True)
    print_result(
        summary,
        json,
        lambda s: [*summaries.format_train(s), *summaries.format_predict(s["predicted"])],
    )


@app.command()
@o.with_data_options()
def ingest(
    data: o.Data,
    test_fraction: o.TestFraction = None,
    contact_sheet: Annotated[
        str | None, Option(metavar="FILE.jpg", help="Draw the crops, doubtful ones first.")
    ] = None,
    force: o.Force = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Catalog labelled photographs, and account for every one."""
    with show_progress():
        summary = api.ingest(
            data, test_fraction=test_fraction, contact_sheet=contact_sheet, force=force, **options
        )
    print_result(summary, json, summaries.format_ingest)


@app.command()
@o.with_data_options()
def train(
    data: o.Data,
    recipe: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Default: `default`, or that of --from.")
    ] = None,
    from_model: Annotated[
        str | None,
        Option("--from", metavar="MODEL", help="Keep this model's networks, and refit the rest."),
    ] = None,
    overrides: o.Overrides = None,
    name: o.Name = "dr",
    test_fraction: o.TestFraction = None,
    time_budget: Annotated[
        str | None, Option(metavar="DURATION", help="Shorten the training to this, such as 2h.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the plan and the estimated time, and stop.")
    ] = False,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Train, evaluate and register a model."""
    with show_progress():
        summary = api.train(
            data,
            recipe=recipe,
            from_model=from_model,
            name=name,
            overrides=overrides or (),
            test_fraction=test_fraction,
            time_budget=time_budget,
            dry_run=dry_run,
            **options,
        )
    print_result(summary, json, itemgetter("plan") if dry_run else summaries.format_train)


@app.command()
@o.with_data_options()
def evaluate(data: o.Data, model: o.Model, json: o.Json = False, **options: Any) -> None:
    """Test a model on labelled photographs that it has not trained on."""
    with show_progress():
        summary = api.evaluate(data, model=model, **options)
    print_result(summary, json, summaries.format_evaluate)


@app.command()
@o.with_data_options()
def compare(
    data: o.Data,
    recipes: Annotated[str, Option(metavar="A,B,C", help="Recipe names or files.")],
    folds: o.Folds = 5,
    test_fraction: o.TestFraction = None,
    overrides: o.Overrides = None,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Rank recipes on the same folds of the training patients."""
    names = [name.strip() for name in recipes.split(",") if name.strip()]
    with show_progress():
        summary = api.compare(
            data,
            recipes=names,
            folds=folds,
            overrides=overrides or (),
            test_fraction=test_fraction,
            **options,
        )
    print_result(summary, json, summaries.format_leaderboard)


@app.command()
@o.with_data_options()
def sweep(
    data: o.Data,
    over: Annotated[
        list[str], Option(metavar="KEY=[A,B]", help="A recipe key and the values to try.")
    ],
    recipe: o.Recipe = "default",
    samples: Annotated[
        int | None, Option(metavar="N", help="Try only this many combinations.")
    ] = None,
    register: Annotated[
        str | None, Option(metavar="MODEL", help="Register the best setting.")
    ] = None,
    folds: o.Folds = 5,
    test_fraction: o.TestFraction = None,
    overrides: o.Overrides = None,
    json: o.Json = False,
    **options: Any,
) -> None:
    """Rank the combinations of some recipe keys' values on the training patients."""
    options |= {
        "samples": samples,
        "register": register,
        "folds": folds,
        "test_fraction": test_fraction,
    }
    with show_progress():
        summary = api.sweep(data, over=over, recipe=recipe, overrides=overrides or (), **options)
    print_result(summary, json, summaries.format_leaderboard)
