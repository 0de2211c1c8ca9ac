"""Resampling of whole groups, since a patient's two eyes are not two independent observations.

A resample is a column of weights: how often each group was drawn. Every metric is a function of
weighted counts, so one sparse product counts a whole block of resamples at once.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 1000
BLOCK_SIZE = 50

# From weights of shape (groups, resamples) to one value per resample for each name.
Statistic = Callable[[np.ndarray], Mapping[str, np.ndarray]]


class Groups:
    """The group of each row of a table."""

    def __init__(self, names: pd.Series) -> None:
        # Sorted, so that the order of the rows does not change an interval.
        self.codes, unique = pd.factorize(names, sort=True, use_na_sentinel=False)
        self.count = len(unique)

    def sum_by_cell(
        self, cells: ArrayLike, cell_count: int, amounts: ArrayLike
    ) -> "scipy.sparse.csr_array":
        """Sums `amounts` by cell and group. Its product with weights gives the cells' totals."""
        indices = (np.asarray(cells, dtype=np.intp), self.codes)
        return scipy.sparse.csr_array(
            (np.asarray(amounts, float), indices), shape=(cell_count, self.count)
        )

    def compute_estimate(self, statistic: Statistic) -> dict[str, float | None]:
        values = statistic(np.ones((self.count, 1)))
        return {name: to_optional_float(value[0]) for name, value in values.items()}

    def resample(self, statistic: Statistic) -> dict[str, np.ndarray]:
        if self.count < 2:
            names = self.compute_estimate(statistic)
            return {name: np.full(RESAMPLE_COUNT, np.nan) for name in names}
        rng = np.random.default_rng(0)
        blocks = []
        for _ in range(RESAMPLE_COUNT // BLOCK_SIZE):
            draws = rng.integers(self.count, size=(BLOCK_SIZE, self.count))
            counts = np.array([np.bincount(draw, minlength=self.count) for draw in draws])
            blocks.append(statistic(counts.T.astype(float, order="C")))
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def compute_interval(values: np.ndarray) -> list[float] | None:
    """The central 95% of the resamples in which the statistic is defined."""
    values = values[np.isfinite(values)]
    return np.percentile(values, [2.5, 97.5]).tolist() if len(values) else None


def to_optional_float(value: float) -> float | None:
    """JSON has no NaN."""
    return float(value) if np.isfinite(value) else None
