"""The out-of-fold predictions from which cut points, probabilities and the threshold are fitted."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from drpipe.classifiers.classifier import ClassifierConfig
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.grading.grader import Grader
from drpipe.grading.model import build_results
from drpipe.jobs.job import Job
from drpipe.selection.validation import SearchProblem

SUFFICIENT_ROWS = 2000
MIN_CORRELATION = 0.9  # of the members that use no network with the whole model


@dataclass(frozen=True)
class OutOfFold:
    job: Job
    predictions: np.ndarray  # for each of `job.search_rows`; NaN where there is none
    folds: np.ndarray  # -1 for a row whose prediction is not the whole model's

    def fit_grader(self, excluded: np.ndarray | bool = False) -> Grader:
        rows = ~(np.isnan(self.predictions[:, 0]) | excluded)
        training = self.job.search_rows[rows]
        fellows = FellowEyes.from_columns(training["patient"], training["eye"])
        labels = training["label"].to_numpy()
        return Grader.fit(self.job.policy, self.predictions[rows], labels, fellows)

    def cross_fit_results(self) -> pd.DataFrame:
        """Results whose cut points and calibration come from the other folds too."""
        outputs, parts = np.column_stack([self.predictions, np.zeros(len(self.predictions))]), []
        for fold in np.unique(self.folds[self.folds >= 0]):
            rows = self.folds == fold
            parts.append(
                build_results(self.fit_grader(rows), self.job.search_rows[rows], outputs[rows])
            )
        return pd.concat(parts).sort_index()


def collect_out_of_fold(
    job: Job,
    problem: SearchProblem,
    configs: list[ClassifierConfig],
    member_predictions: list[np.ndarray],
    member_weights: list[float],
) -> OutOfFold:
    """A network leaves few patients unseen. If the members that use no network correlate with the
    whole model on those, their predictions substitute for it on the others."""
    row_count, predictions = len(job.search_rows), np.average(member_predictions, 0, member_weights)
    all_rows = np.full((row_count, 2), np.nan)
    all_rows[problem.validated] = predictions
    seen = np.flatnonzero(problem.folds[:row_count] < 0)
    in_sample = job.recipe.in_sample_names | job.reused_features.keys() & job.recipe.learned.keys()
    proxies = [i for i, c in enumerate(configs) if not {*c.inputs} & in_sample]
    if len(seen) and proxies and len(predictions) < SUFFICIENT_ROWS:
        weights = np.take(member_weights, proxies)
        proxy = np.average(np.take(member_predictions, proxies, 0), 0, weights)[:, 0]
        if np.corrcoef(proxy, predictions[:, 0])[0, 1] >= MIN_CORRELATION:
            folds = job.assign_folds_with_copies(job.recipe.search.folds)
            proxy_problem = replace(problem, folds=folds, validated=seen)
            substitutes = [proxy_problem.predict_out_of_fold(configs[i]) for i in proxies]
            all_rows[seen] = np.average(substitutes, 0, weights)
            linear_map = np.polyfit(proxy, predictions[:, 0], 1)
            all_rows[seen, 0] = np.polyval(linear_map, all_rows[seen, 0])
    return OutOfFold(job, all_rows, problem.folds[:row_count])
