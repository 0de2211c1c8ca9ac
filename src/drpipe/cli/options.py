"""Arguments and options that several commands take."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

Workspace = Annotated[
    str | None,
    Option(metavar="FOLDER|URL", help="Default: DRPIPE_WORKSPACE, or ./drpipe-workspace."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[
    bool,
    Option("--force", help="Replace an output file that drpipe did not write, or was modified."),
]
Data = Annotated[list[str], Argument(help="Directories or zip files of labelled photographs.")]
Model = Annotated[
    str, Option(metavar="MODEL[@ALIAS|:VERSION]", help="A bare name means its champion.")
]
Name = Annotated[str, Option(metavar="MODEL", help="The name to register the model under.")]
Recipe = Annotated[str, Option(metavar="NAME|FILE", help="See `drpipe recipes list`.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as search.folds=3."),
]
TestFraction = Annotated[
    float | None, Option(help="Share of patients held out (0.2). With 0, metrics are out-of-fold.")
]
Folds = Annotated[int, Option(help="Of the training patients. With 1, a fifth of them validate.")]
_COLUMN = Annotated[str | None, Option(metavar="NAME", help="If its header is not recognised.")]
_DATA_OPTIONS = {
    "labels": Annotated[
        str | None, Option(metavar="FILE", help="The label table, if it is not beside the images.")
    ],
    **{f"{role}_column": _COLUMN for role in ("image", "grade", "patient", "eye")},
    "scale": Annotated[
        str | None,
        Option(help="The labels' scale: a built-in target, such as icdr, messidor or any-dr."),
    ],
    "target": Annotated[
        str | None,
        Option(metavar="NAME", help="What to grade: macular-oedema, gradability, or your own."),
    ],
    "grades": Annotated[
        str | None, Option(metavar="A,B,C", help="The target's grades, from the mildest (no,yes).")
    ],
    "refer_from": Annotated[
        str | None, Option(metavar="GRADE", help="The first grade that needs referral.")
    ],
    "by": Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Give metrics for each of its values.")
    ],
    "contrast_filter": Annotated[
        str | None,
        Option(metavar="KIND", help="Of mixed images, use none, gaussian, clahe or equalized."),
    ],
    "max_rejected": Annotated[
        float | None, Option(help="Stop if a larger share of labelled images is rejected (0.4).")
    ],
}
Command = Callable[..., None]


def with_data_options(*names: str) -> Callable[[Command], Command]:
    """Declares `--workspace` and the options on reading data, which arrive in `**options`."""

    def add_options(command: Any) -> Command:
        types = {name: _DATA_OPTIONS[name] for name in names or _DATA_OPTIONS}
        *declared, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=type_)
            for name, type_ in (types | {"workspace": Workspace}).items()
        ]
        command.__signature__ = inspect.Signature([*declared, *added])
        return command

    return add_options
