"""Cross-validates settings on the training patients. One trial is one fold of one setting."""

import io
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
from upath import UPath

from drpipe.compute import Compute, Config, InlineCompute
from drpipe.datasets.rows import get_locations, select_graded
from drpipe.errors import DrpipeError, InputError, StorageError, format_error
from drpipe.evaluation.assessment import compute_outcomes
from drpipe.evaluation.comparison import rank_by_qwk, run_paired_test
from drpipe.finetuning.training import train_networks
from drpipe.jobs import cached_features
from drpipe.jobs.job import Job
from drpipe.jobs.preflight import check_classifiers, estimate_feature_bytes
from drpipe.progress import track_progress
from drpipe.recipes.schema import Recipe
from drpipe.registry import release
from drpipe.registry.reuse import resolve_job
from drpipe.selection import search
from drpipe.selection.samplers import ListSampler
from drpipe.selection.trials import TrialScheduler, TrialStore
from drpipe.spec import compute_digest

SINGLE_SPLIT_FOLD_COUNT = 5  # with one fold, this share of the training patients validates
SCREENING_SHARE = 0.4  # of the folds, after which poor settings stop
TIMED_ROW_COUNT = 64


def _validate_fold(job: Job) -> pd.DataFrame:
    """The validation patients' outcomes, with timings in `attrs`."""
    compute, started = InlineCompute(job.precision), time.monotonic()
    job.check_trainable()
    if job.recipe.learned:
        cached_features.fill_all_caches(job := train_networks(job, compute), compute)
    model = search.search_and_fit(job, compute).model
    fit_seconds = time.monotonic() - started
    outcomes = compute_outcomes(model, job, job.held_out, compute)[0].drop(columns="keypoints")
    sample = select_graded(job.held_out).head(TIMED_ROW_COUNT)
    blocks, started = cached_features.load_blocks(job, sample), time.perf_counter()
    model.predict_outputs(blocks)
    outcomes.attrs = {
        "fit_seconds": fit_seconds,
        "classifier_seconds": (time.perf_counter() - started) / len(sample),
        "features": list(model.recipe.features),
    }
    return outcomes


def run_fold_trial(
    config: Config, shared: tuple[dict[str, Job], TrialStore]
) -> Iterator[dict[str, Any]]:
    (jobs, store), started = shared, time.monotonic()
    try:
        outcomes = _validate_fold(replace(jobs[config["job"]], fold=tuple(config["fold"])))
    except (ConnectionError, TimeoutError, StorageError):
        raise  # Ray Tune retries the trial
    except Exception as error:  # one setting must not cost the others their results
        yield {
            "score": 0.0,
            "error": format_error(error),
            "is_input_error": isinstance(error, InputError),
        }
    else:
        yield store.write_result(config, 0.0, outcomes.to_parquet(), started)


class _FoldTrials(TrialScheduler):
    """A failure is not stored, so the next run tries again."""

    def __init__(self, store: TrialStore, configs: list[Config]) -> None:
        self.errors: dict[str, Exception] = {}
        super().__init__(
            store,
            ListSampler(configs),
            track_progress("Sweep", len(configs), "folds"),
            len(configs),
        )

    def tell(self, config: Config, result: dict[str, Any]) -> None:
        if "error" not in result:
            return super().tell(config, result)
        error_type = InputError if result["is_input_error"] else DrpipeError
        self.errors[compute_digest(config)] = error_type(result["error"])
        self.advance(1)


def _compute_network_key(job: Job) -> str:
    """Equal for jobs that train the same networks, and empty if there are none."""
    recipe = job.recipe
    method = (
        recipe.augment,
        recipe.copies,
        recipe.balance_networks,
        recipe.seed,
        recipe.search.unseen,
    )
    inputs = [recipe.features[name] for name in job.network_inputs]
    return (
        compute_digest(recipe.learned, inputs, method, recipe.crop_size) if recipe.learned else ""
    )


@dataclass
class CrossValidation:
    fold_count: int
    compute: Compute
    create_directory: Callable[[], UPath]
    jobs: dict[str, Job] = field(default_factory=dict)  # by setting name
    computed_hashes: set[str] = field(default_factory=set)
    outcomes: dict[str, list[pd.DataFrame]] = field(default_factory=dict)  # one for each fold
    errors: dict[str, Exception] = field(default_factory=dict)

    def add_setting(self, name: str, recipe: Recipe, workspace: UPath, catalog_uri: str) -> None:
        """Caches the frozen features, and all crops, which trials could only compute serially."""
        try:
            check_classifiers(recipe)
            job = resolve_job(workspace, catalog_uri, recipe, self.compute, self.create_directory)
            if (patient_count := job.training["group"].nunique()) < self.get_fold(0)[1]:
                raise InputError(f"There are {patient_count} training patients. Use fewer --folds.")
            job.crops.fill(get_locations(select_graded(job.rows)), self.compute)
            self.computed_hashes |= cached_features.fill_all_caches(job, self.compute)
        except (ConnectionError, TimeoutError, StorageError):
            raise  # Prefect retries the stage
        except Exception as error:
            self.errors[name] = error
        else:
            self.jobs[name] = job

    def get_fold(self, index: int) -> tuple[int, int]:
        return index, self.fold_count if self.fold_count > 1 else SINGLE_SPLIT_FOLD_COUNT

    def get_pooled_outcomes(self) -> dict[str, pd.DataFrame]:
        return {
            name: pd.concat(self.outcomes[name]).sort_values("image", ignore_index=True)
            for name in self.jobs
            if name in self.outcomes
        }

    def run(self, stop_early: bool) -> None:
        """Rounds are synchronous, so the result does not depend on the number of workers."""
        screening_count = math.ceil(SCREENING_SHARE * self.fold_count)
        if not stop_early or len(self.jobs) == 1:
            screening_count = self.fold_count
        self._run_folds(list(self.jobs), range(screening_count))
        if self.outcomes and screening_count < self.fold_count:
            self._run_folds(self._find_contenders(), range(screening_count, self.fold_count))

    def _find_contenders(self) -> list[str]:
        """The settings that are not worse than the leader beyond chance."""
        pooled = self.get_pooled_outcomes()
        target = self.jobs[next(iter(pooled))].catalog.target
        leader = pooled[rank_by_qwk(pooled, target)[0]]
        intervals = {
            name: run_paired_test(table, leader, target)["interval"]
            for name, table in pooled.items()
        }
        return [name for name, bounds in intervals.items() if not bounds or bounds[1] >= 0]

    def _run_folds(self, names: Sequence[str], fold_indices: range) -> None:
        # Settings that share networks wait for the first, so that each network is trained once.
        first_names = {_compute_network_key(self.jobs[name]): name for name in reversed(names)}
        frozen = [name for name in names if not self.jobs[name].recipe.learned]
        training = [name for name in first_names.values() if name not in frozen]
        reusing = [name for name in names if name not in frozen + training]
        for group in filter(None, (frozen, training, reusing)):
            self._run_group(group, fold_indices, network=group is not frozen)

    def _run_group(self, names: list[str], fold_indices: range, network: bool) -> None:
        keys = {
            name: release.compute_conditions_digest(self.jobs[name], {"recipe_name": ""})
            for name in names
        }
        configs = [
            (name, {"job": keys[name], "fold": self.get_fold(index)})
            for name in names
            for index in fold_indices
        ]
        job = self.jobs[names[0]]
        store = TrialStore(
            job.workspace / "searches" / compute_digest("sweep", UPath(job.catalog_uri).name)
        )
        store.write_photographs(job.training["sha256"])
        trials, crash = _FoldTrials(store, [config for _, config in configs]), None
        if trials.next_config is not None:
            shared = {keys[name]: self.jobs[name] for name in names}, store
            memory_bytes = max(estimate_memory(self.jobs[name]) for name in names)
            try:
                self.compute.tune(
                    run_fold_trial, shared, trials, network=network, memory_bytes=memory_bytes
                )
            except DrpipeError as error:  # a trial's process kept dying, and the others have ended
                if not trials.is_exhausted:
                    raise
                crash = error
        for name, config in configs:
            if failure := trials.errors.get(compute_digest(config)) or (
                compute_digest(config) not in trials.records and crash
            ):
                self.errors.setdefault(name, failure)
                self.outcomes.pop(name, None)
            elif name not in self.errors:
                table = pd.read_parquet(io.BytesIO(store.read_artifact(config)))
                self.outcomes.setdefault(name, []).append(table)


def estimate_memory(job: Job) -> int:
    """A trial's peak in bytes: its features, raw and projected, and its kernel matrices."""
    limits, row_count = job.recipe.search, len(job.training) * (1 + job.recipe.copies)
    column_count = row_count if row_count <= limits.exact_rows else limits.landmarks
    feature_total = 3 * len(job.training) * estimate_feature_bytes(job.recipe)
    return feature_total + search.TRIAL_BYTES_PER_PAIR * row_count * column_count
