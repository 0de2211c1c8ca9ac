"""Which rows a network trains on."""

import numpy as np

from drpipe.networks.spec import Detectors, TrainerSpec


def _slice_shuffled_cycles(rows: np.ndarray, start: int, count: int, seed: list[int]) -> np.ndarray:
    """A slice of endlessly repeated, reshuffled `rows`: none repeats before all have occurred."""
    cycles = range(start // len(rows), (start + count) // len(rows) + 1)
    shuffled = [np.random.default_rng([*seed, cycle]).permutation(rows) for cycle in cycles]
    return np.concatenate(shuffled)[start % len(rows) :][:count]


def sample_epoch(grades: np.ndarray, spec: TrainerSpec, epoch: int, seed: int) -> np.ndarray:
    """`spec.count_epoch_images` rows. A grade's share follows its count ** (1 - spec.resample)."""
    values, counts = np.unique(grades, return_counts=True)
    shares = np.cumsum(counts ** (1 - spec.resample))
    ends = np.rint(spec.count_epoch_images(len(grades)) * shares / shares[-1]).astype(int)
    parts = [
        _slice_shuffled_cycles(np.flatnonzero(grades == grade), epoch * count, count, [seed, grade])
        for grade, count in zip(values, np.diff(ends, prepend=0), strict=True)
    ]
    return np.random.default_rng([seed, epoch]).permutation(np.concatenate(parts))


def undersample_rows(grades: np.ndarray, spec: Detectors, seed: int) -> np.ndarray:
    """The sorted indices of at most `spec.max_images` rows. A grade's share follows its
    count ** (1 - spec.resample), until all of its rows are selected."""
    ranks = np.empty(len(grades))
    for grade, count in zip(*np.unique(grades, return_counts=True), strict=True):
        order = np.random.default_rng([seed, grade]).permutation(count)
        ranks[grades == grade] = order / count ** (1 - spec.resample)
    return np.sort(np.argsort(ranks, kind="stable")[: spec.max_images])
