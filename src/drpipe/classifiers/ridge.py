"""Ordinal kernel regression: ridge regression on the grade, or on each grade for a softmax."""

from typing import ClassVar, Literal

import numpy as np
import scipy
from pydantic import Field

from drpipe.classifiers.classifier import Arrays
from drpipe.classifiers.kernel_machine import FoldPredictor, KernelMachine, Solution
from drpipe.classifiers.link import fit_softmax_link


class Ridge(KernelMachine):
    kind = "kernel-ridge"
    default_space: ClassVar = {"gamma": [0.1, 0.3], "penalty": [0.1, 0.3]}

    penalty: float = Field(0.3, gt=0)
    link: Literal["identity", "softmax"] = "identity"

    def _solve(self, matrix: np.ndarray, ridge: np.ndarray | float, rhs: np.ndarray) -> np.ndarray:
        matrix = matrix.astype(np.float64, copy=False)
        matrix[np.diag_indices_from(matrix)] += ridge
        definite = self.kernel != "sigmoid" and self.offset >= 0
        return scipy.linalg.solve(
            matrix.T,
            rhs,
            assume_a="pos" if definite else "sym",
            overwrite_a=True,
            check_finite=False,
        )

    def _centre_targets(self, y: np.ndarray, weights: np.ndarray, grade_count: int) -> Solution:
        """The targets less their means, and those means."""
        targets = np.eye(grade_count)[y] if self.link == "softmax" else y[:, None]
        means = np.average(targets, 0, weights)
        return targets - means, means

    def solve_dual(
        self, kernel: np.ndarray, y: np.ndarray, weights: np.ndarray, grade_count: int
    ) -> Solution:
        targets, means = self._centre_targets(y, weights, grade_count)
        return self._solve(kernel, self.penalty / weights, targets), means

    def solve_primal(
        self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, grade_count: int
    ) -> Solution:
        targets, means = self._centre_targets(y, weights, grade_count)
        root = np.sqrt(weights, dtype=np.float32)[:, None]
        x *= root
        return self._solve(x.T @ x, self.penalty, x.T @ (root * targets).astype(np.float32)), means

    def decode_outputs(self, outputs: np.ndarray, grade_count: int) -> np.ndarray:
        grades = np.arange(grade_count)
        score = (
            scipy.special.softmax(outputs, 1) @ grades if self.link == "softmax" else outputs[:, 0]
        )
        return np.column_stack([score, np.clip(np.rint(score), 0, grade_count - 1)])

    def fit_link(
        self, solution: Solution, predict_fold: FoldPredictor, y: np.ndarray, groups: np.ndarray
    ) -> Solution:
        is_softmax = self.link == "softmax"
        return fit_softmax_link(solution, predict_fold, y, groups) if is_softmax else solution

    def compute_evidence(self, state: Arrays, x: np.ndarray, grade_count: int) -> np.ndarray:
        if self.link != "softmax":
            return super().compute_evidence(state, x, grade_count)
        # A saturated softmax does not respond to a lesion, but its log odds do. In a healthy eye,
        # this changes as the score does.
        logits = self.compute_outputs(state, x)
        log_odds = scipy.special.logsumexp(logits[:, 1:], axis=1) - logits[:, 0]
        return log_odds * min(1.0, self.decode_outputs(logits[:1], grade_count)[0, 0])
