"""Converts classifier outputs to grades and referrals, with or without the fellow eye."""

from typing import Literal

import numpy as np

from drpipe.grading.calibration import NEVER, Calibration, Objective
from drpipe.grading.fellow_eyes import FellowEyes
from drpipe.spec import Spec
from drpipe.targets import GRADABILITY, Target

MIN_PAIRED_EYES = 40  # with fewer, a second calibration would overfit
MIN_POSITIVES = 10  # referable eyes among the paired ones


class Policy(Spec):
    target: Target
    objective: Objective = "qwk"
    grade_by: Literal["cuts", "vote"] = "cuts"
    fellow_eye: bool = True
    sensitivity: float = 0.9

    def calibrate(self, scores: np.ndarray, y: np.ndarray) -> Calibration:
        return Calibration.fit(scores, y, self.target, self.objective, self.sensitivity)


def _fit_fellow_weight(own_scores: np.ndarray, fellow_scores: np.ndarray, y: np.ndarray) -> float:
    """By least squares, and at most 0.5, so that the fellow eye never outweighs the eye itself."""
    x = np.column_stack([own_scores, fellow_scores, np.ones(len(y))])
    slopes = np.linalg.lstsq(x, y)[0][:2].clip(0)
    return float(min(0.5, slopes[1] / slopes.sum())) if slopes.any() else 0.0


class Grader(Spec):
    """Lone and paired eyes each have their own calibration, as mixing narrows the scores."""

    policy: Policy
    lone: Calibration
    paired: Calibration | None = None
    fellow_weight: float = 0
    keeps_own_result: bool  # whether a referable eye is protected from a healthy fellow eye

    @property
    def target(self) -> Target:
        return self.policy.target

    @classmethod
    def fit(
        cls, policy: Policy, outputs: np.ndarray, y: np.ndarray, fellows: FellowEyes
    ) -> "Grader":
        scores = outputs[:, 0].astype(np.float64)
        lone, fellow_scores = policy.calibrate(scores, y), fellows.get_fellow_scores(scores)
        has_fellow = ~np.isnan(fellow_scores)
        scores, fellow_scores, y = scores[has_fellow], fellow_scores[has_fellow], y[has_fellow]
        positive_count = np.sum(y >= policy.target.referable_from)
        # Image quality belongs to one exposure, not to the patient.
        uses_fellow = policy.fellow_eye and policy.target.name != GRADABILITY
        if not uses_fellow or len(y) < MIN_PAIRED_EYES or positive_count < MIN_POSITIVES:
            return cls(policy=policy, lone=lone, keeps_own_result=True)
        weight = _fit_fellow_weight(scores, fellow_scores, y)
        paired = policy.calibrate(scores + weight * (fellow_scores - scores), y)
        # A grade that a lone eye can get needs a cut point for paired eyes too.
        cuts = np.where(np.abs(paired.cuts) < NEVER, paired.cuts, lone.cuts)
        paired = paired.model_copy(update={"cuts": tuple(np.maximum.accumulate(cuts).tolist())})
        grader = cls(
            policy=policy, lone=lone, paired=paired, fellow_weight=weight, keeps_own_result=True
        )
        # The cut points set the floors, which change the scores that the probabilities read.
        curves = policy.calibrate(grader._blend_scores(scores, fellow_scores), y).curves
        return grader.model_copy(update={"paired": paired.model_copy(update={"curves": curves})})

    def _blend_scores(self, own_scores: np.ndarray, fellow_scores: np.ndarray) -> np.ndarray:
        scores = own_scores + self.fellow_weight * (fellow_scores - own_scores)
        if not (self.keeps_own_result and self.paired):
            return scores
        # Disease can be one-sided, so a referable grade stays referable, and a worse one worse.
        referable_from = self.target.referable_from
        own_grades = np.minimum(self.lone.predict_grades(own_scores), referable_from + 1)
        floors = np.take(self.paired.cuts, own_grades - 1)
        return np.where(own_grades >= referable_from, np.maximum(scores, floors), scores)

    def apply(self, outputs: np.ndarray, fellows: FellowEyes) -> dict[str, np.ndarray]:
        own_scores = outputs[:, 0].astype(np.float64)
        fellow_scores = fellows.get_fellow_scores(own_scores)
        is_paired = ~np.isnan(fellow_scores) & (self.paired is not None)
        scores = np.where(is_paired, self._blend_scores(own_scores, fellow_scores), own_scores)
        grades, is_referred = outputs[:, 1].astype(int), np.zeros(len(own_scores), bool)
        probabilities = np.zeros((len(own_scores), len(self.target.grades)))
        for rows, calibration in ((~is_paired, self.lone), (is_paired, self.paired or self.lone)):
            probabilities[rows] = calibration.predict_probabilities(scores[rows], self.target)
            is_referred[rows] = scores[rows] >= calibration.refer_from
            if self.policy.grade_by == "cuts":
                grades[rows] = calibration.predict_grades(scores[rows])
        if self.keeps_own_result:
            # The lone threshold already meets the sensitivity. A second one only costs specificity.
            is_referred = own_scores >= self.lone.refer_from
        return {
            "grade": grades,
            "score": scores,
            "p_referable": probabilities[:, self.target.referable_from :].sum(1).clip(0, 1),
            # A referable grade is always referred, whatever the threshold.
            "referable": is_referred | (grades >= self.target.referable_from),
            **{f"p_{grade}": column for grade, column in enumerate(probabilities.T)},
            "paired": is_paired,
        }

    def get_referral_probabilities(self) -> dict[str, float]:
        column = self.target.referable_from - 1
        paired = None if self.keeps_own_result else self.paired
        calibrations = {"threshold": self.lone, "paired_threshold": paired}
        return {
            name: float(c.predict_cumulative(np.array([c.refer_from]), self.target)[0, column])
            for name, c in calibrations.items()
            if c
        }
