"""From a score to probabilities, a grade and a referral. Fitted on out-of-fold scores."""

from typing import Literal

import numpy as np
import scipy

from drpipe.spec import Spec
from drpipe.targets import Target

Objective = Literal["qwk", "accuracy"]
NEVER = 1e9  # a cut point that no score reaches


def _fit_logistic(scores: np.ndarray, is_positive: np.ndarray) -> tuple[float, float]:
    """Platt scaling. Smoothed targets keep it finite on separable data. The slope is >= 0."""
    positive_count = is_positive.sum()
    high, low = (positive_count + 1) / (positive_count + 2), 1 / ((~is_positive).sum() + 2)
    smoothed_targets = np.where(is_positive, high, low)
    prior_logit = float(np.log(smoothed_targets.mean() / (1 - smoothed_targets.mean())))
    centre, deviation = scores.mean(), scores.std() + 1e-9
    x = np.column_stack([(scores - centre) / deviation, np.ones(len(scores))])

    def compute_loss(w: np.ndarray) -> float:
        return float((np.logaddexp(0, x @ w) - smoothed_targets * (x @ w)).sum())

    w = np.array([0, prior_logit])
    for _ in range(50):
        p = scipy.special.expit(x @ w)
        hessian = (x.T * (p * (1 - p))) @ x + 1e-6 * np.eye(2)
        step = np.linalg.solve(hessian, x.T @ (p - smoothed_targets))
        current_loss = compute_loss(w)
        while compute_loss(w - step) > current_loss + 1e-9:
            step /= 2
        w = w - step
        if np.abs(step).max() < 1e-6:
            break
    if w[0] <= 0:
        return 0.0, prior_logit
    return float(w[0] / deviation), float(w[1] - w[0] * centre / deviation)


def _maximize_expected_qwk(
    expected: np.ndarray, probabilities: np.ndarray, grid_expected: np.ndarray
) -> np.ndarray:
    """The grades that maximise expected QWK round the expected grade after stretching it about its
    mean by 1 / QWK. That leaves one parameter to fit; free cut points would overfit."""
    grades, mean = np.arange(probabilities.shape[1]), expected.mean()
    second_moment = (probabilities @ grades**2).mean()

    def round_to_grades(values: np.ndarray, kappa: float) -> np.ndarray:
        return np.clip(np.rint(mean + (values - mean) / kappa), 0, grades[-1])

    kappa = 0.5
    for _ in range(8):
        predicted = round_to_grades(expected, kappa)
        agreement = 2 * (np.mean(predicted * expected) - mean * predicted.mean())
        disagreement = second_moment + np.mean(predicted**2) - 2 * mean * predicted.mean()
        kappa = max(0.05, agreement / disagreement)
    return round_to_grades(grid_expected, kappa)


class Calibration(Spec):
    curves: tuple[tuple[float, float], ...]  # slope and intercept of P(grade >= 1), >= 2, ...
    cuts: tuple[float, ...] = ()  # the lowest score of grade 1, 2, ...
    refer_from: float = 0  # the lowest score that is referred

    @classmethod
    def fit(
        cls,
        scores: np.ndarray,
        y: np.ndarray,
        target: Target,
        objective: Objective,
        sensitivity: float,
    ) -> "Calibration":
        steps = range(1, len(target.grades))
        curves = cls(curves=tuple(_fit_logistic(scores, y >= grade) for grade in steps))
        margin = 0.5 * np.ptp(scores) + 1e-6
        grid = np.linspace(scores.min() - margin, scores.max() + margin, 4000)
        if objective == "accuracy":
            grades = curves.predict_probabilities(grid, target).argmax(1)
        else:
            expected, grid_expected = (
                curves.predict_cumulative(values, target).sum(1) for values in (scores, grid)
            )
            probabilities = curves.predict_probabilities(scores, target)
            grades = _maximize_expected_qwk(expected, probabilities, grid_expected)
        cut_indices = np.searchsorted(np.maximum.accumulate(grades), steps)
        cuts = np.concatenate([[-NEVER], grid[1:], [NEVER]])[cut_indices]
        # This rank gives new patients at least the target sensitivity on average.
        positive_scores = np.sort(scores[y >= target.referable_from])
        rank = max(0, int((1 - sensitivity) * (len(positive_scores) + 1) + 1e-9) - 1)
        refer_from = float(positive_scores[rank]) if len(positive_scores) else -NEVER
        return cls(curves=curves.curves, cuts=tuple(cuts), refer_from=refer_from)

    def predict_cumulative(self, scores: np.ndarray, target: Target) -> np.ndarray:
        """P(grade >= 1), P(grade >= 2), ... Where curves cross, the referable curve is kept."""
        slopes, intercepts = np.array(self.curves).T
        p = scipy.special.expit(scores[:, None] * slopes + intercepts)
        anchor = target.referable_from - 1
        p[:, anchor:] = np.minimum.accumulate(p[:, anchor:], axis=1)
        p[:, anchor::-1] = np.maximum.accumulate(p[:, anchor::-1], axis=1)
        return p

    def predict_probabilities(self, scores: np.ndarray, target: Target) -> np.ndarray:
        return 0.0 - np.diff(self.predict_cumulative(scores, target), prepend=1, append=0, axis=1)

    def predict_grades(self, scores: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.cuts, scores, side="right")
