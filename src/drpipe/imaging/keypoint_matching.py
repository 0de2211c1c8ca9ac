"""Groups the images whose keypoints match under mirroring, rotation, zoom and translation."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import cv2
import numpy as np
import scipy

from drpipe.compute import Compute
from drpipe.imaging.keypoints import KEYPOINT_COUNT, MAP_SIZE, VIEW, VIEW_SIZE

_MIN_INLIER_COUNT = 6
_MIN_CORRELATION = 0.5
# In an underexposed photograph, much of the map is JPEG noise; more inliers compensate.
_HIGH_INLIER_COUNT, _MIN_HIGH_INLIER_CORRELATION = 12, 0.3
# Two nearly opaque eyes show little but their camera's dust, which aligns without any transform.
_MIN_IDENTITY_CORRELATION = 0.7
_MAX_IDENTITY_DISPLACEMENT = 4  # pixels
_RIM_POINTS = np.array([(0, 1), (2, 1), (1, 0), (1, 2)]) * VIEW_SIZE / 2
_BLOCKS_PER_SIDE = 4
_MIN_BLOCK_COUNT = 6
_TABLE_COUNT = 48
# Differing descriptor bits, of 64, for a match to vote for a pair. Chance matches grow with the
# number of views, so the limit falls from 14 at 1,000 views to 10 at 100,000.
_VOTE_DISTANCE_BY_LOG_VIEW_COUNT = (3, 5), (14.5, 10.5)
_MAX_MATCH_DISTANCE = 18  # differing bits for a match to take part in verification
_MIN_VOTE_COUNT = 2
_MAX_FAILURE_COUNT = 3  # failed verifications per view, which keeps the cost linear
_MAX_INLIER_ERROR = 2.5  # pixels
_MAX_SCALE = 1.6
MIN_PARALLEL_VIEW_COUNT = 10_000  # fewer take less time than starting workers
_TABLE_TASK_COUNT = 8  # few, because each task is sent every descriptor
_PAIRS_PER_TASK = 500
Pair = tuple[int, int]  # indices of two views


def group_signatures(signatures: Sequence[bytes], compute: Compute | None = None) -> np.ndarray:
    """A number for each signature, shared by copies. An empty signature matches nothing. The
    workers of `compute` take over most of the work on a large set, with the same result."""
    distinct = sorted(set(signatures))  # so that the result does not depend on the input order
    indexes = {signature: index for index, signature in enumerate(distinct)}
    views = np.frombuffer(b"".join(distinct), VIEW)
    view_counts = [len(data) // VIEW.itemsize for data in distinct]
    owners = np.repeat(np.arange(len(distinct)), view_counts).tolist()
    compute = compute if len(views) >= MIN_PARALLEL_VIEW_COUNT else None
    candidates = [*map(tuple, _find_candidates(views["keypoints"]["descriptor"], compute).tolist())]
    verdicts: dict[Pair, bool] = {}
    # Which pairs are verified depends on the earlier verdicts, but most of those are negative. So
    # a pass that assumes this for every unknown pair predicts nearly all that will be needed.
    while compute:
        unknown_pairs: list[Pair] = []
        _merge_pairs(candidates, owners, verdicts, unknown_pairs.append)
        if len(unknown_pairs) < _PAIRS_PER_TASK:
            break
        batches = np.array_split(unknown_pairs, len(unknown_pairs) // _PAIRS_PER_TASK)
        for result in compute.map(_verify_pairs, [(pairs, views[pairs]) for pairs in batches]):
            verdicts |= result
    groups = _merge_pairs(
        candidates, owners, verdicts, lambda pair: _is_same_retina(views[pair[0]], views[pair[1]])
    )
    numbers = [
        groups[indexes[signature]] if signature else len(distinct) + row
        for row, signature in enumerate(signatures)
    ]
    return np.array(numbers, dtype=np.int64)


def _merge_pairs(
    candidates: list[Pair],
    owners: list[int],
    verdicts: dict[Pair, bool],
    verify: Callable[[Pair], bool | None],
) -> "scipy.cluster.hierarchy.DisjointSet":
    """Groups the `owners` of the views. `verify` is called for the pairs that have no verdict."""
    groups, failure_counts = scipy.cluster.hierarchy.DisjointSet(owners), [0] * len(owners)
    for pair in candidates:
        first, second = pair
        if max(failure_counts[first], failure_counts[second]) >= _MAX_FAILURE_COUNT:
            continue
        if groups.connected(owners[first], owners[second]):
            continue
        if verdicts[pair] if pair in verdicts else verify(pair):
            groups.merge(owners[first], owners[second])
        else:
            failure_counts[first] += 1
            failure_counts[second] += 1
    return groups


def _verify_pairs(batch: tuple[np.ndarray, np.ndarray]) -> dict[Pair, bool]:
    """`batch` has the index pairs, and the two views of each."""
    pairs, views = batch
    return {
        (first, second): _is_same_retina(*pair_views)
        for (first, second), pair_views in zip(pairs.tolist(), views, strict=True)
    }


def _deduplicate_votes(votes: Iterable[np.ndarray]) -> np.ndarray:
    """A keypoint votes once for a pair."""
    ordered = np.sort(np.concatenate(list(votes)))
    return ordered[np.diff(ordered, prepend=-1) > 0]


def _collect_votes(descriptors: np.ndarray, permutations: np.ndarray) -> np.ndarray:
    """Each table sorts all descriptors under one of the `permutations` of their bits and compares
    adjacent ones, so the work per descriptor is constant. A vote encodes a pair and a keypoint."""
    view_count, flat = len(descriptors), descriptors.ravel()
    indexes = np.flatnonzero(flat).astype(np.uint64)
    index_bits = np.uint64(len(flat).bit_length())
    index_mask = (np.uint64(1) << index_bits) - np.uint64(1)
    word_columns = flat[indexes].view("<u2").reshape(-1, 4).T.copy()
    byte_bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1).astype(np.uint64)
    max_distance = np.interp(np.log10(view_count + 1), *_VOTE_DISTANCE_BY_LOG_VIEW_COUNT)
    votes = []
    for permutation in permutations:
        bit_values = (np.uint64(1) << permutation.astype(np.uint64)).reshape(4, 2, 8)
        keys = indexes.copy()
        for column, (low, high) in zip(word_columns, bit_values, strict=True):
            table = (byte_bits @ high)[:, None] | byte_bits @ low
            keys |= (table & ~index_mask).take(column)
        keys.sort()
        order = (keys & index_mask).view(np.int64)
        ordered = flat[order]
        distances = np.bitwise_count(ordered[1:] ^ ordered[:-1])
        near = np.flatnonzero(distances <= int(max_distance))
        first, second = order[near], order[near + 1]
        first, second = np.minimum(first, second), np.maximum(first, second)
        pairs = first // KEYPOINT_COUNT * view_count + second // KEYPOINT_COUNT
        votes.append(pairs * KEYPOINT_COUNT + first % KEYPOINT_COUNT)
    return _deduplicate_votes(votes)


def _find_candidates(descriptors: np.ndarray, compute: Compute | None) -> np.ndarray:
    """Pairs of views with several similar descriptors, those with the most first."""
    view_count, rng = len(descriptors), np.random.default_rng(0)
    permutations = np.array([rng.permutation(64) for _ in range(_TABLE_COUNT)])
    collect = partial(_collect_votes, np.ascontiguousarray(descriptors))
    if compute:
        votes = _deduplicate_votes(compute.map(collect, np.split(permutations, _TABLE_TASK_COUNT)))
    else:
        votes = collect(permutations)
    pairs, vote_counts = np.unique(votes // KEYPOINT_COUNT, return_counts=True)
    enough = vote_counts >= _MIN_VOTE_COUNT
    pairs = pairs[enough][np.argsort(-vote_counts[enough], kind="stable")]
    return np.column_stack(np.divmod(pairs, max(view_count, 1)))


def _is_same_retina(first: np.void, second: np.void) -> bool:
    """Dust and reflections repeat per camera and yield inliers too, so the maps must also agree."""
    inlier_count, transform = _estimate_transform(first["keypoints"], second["keypoints"])
    if inlier_count < _MIN_INLIER_COUNT:
        return False
    displacements = _RIM_POINTS @ transform[:, :2].T + transform[:, 2] - _RIM_POINTS
    if np.abs(displacements).max() <= _MAX_IDENTITY_DISPLACEMENT:
        threshold = _MIN_IDENTITY_CORRELATION
    elif inlier_count >= _HIGH_INLIER_COUNT:
        threshold = _MIN_HIGH_INLIER_CORRELATION
    else:
        threshold = _MIN_CORRELATION
    return _correlate_maps(first["vessel_map"], second["vessel_map"], transform) >= threshold


def _estimate_transform(first: np.ndarray, second: np.ndarray) -> tuple[int, np.ndarray]:
    """The inlier count of the best similarity transform, mirrored or not, and an affine fit to
    those inliers, which also absorbs a small difference in aspect ratio."""
    best = 0, np.eye(2, 3)
    first, second = first[first["descriptor"] > 0], second[second["descriptor"] > 0]
    distances = np.bitwise_count(first["descriptor"][:, None] ^ second["descriptor"])
    nearest, rows = distances.argmin(axis=1), np.arange(len(first))
    is_mutual = distances.argmin(axis=0)[nearest] == rows
    is_match = is_mutual & (distances[rows, nearest] <= _MAX_MATCH_DISTANCE)
    if is_match.sum() < _MIN_INLIER_COUNT:
        return best
    source, target = (
        np.column_stack([keypoints["x"], keypoints["y"]]).astype(np.float32)
        for keypoints in (first[is_match], second[nearest[is_match]])
    )
    for axes in ([0, 1], [1, 0]):  # swapping x and y is a mirroring
        transform, inliers = cv2.estimateAffinePartial2D(
            source.take(axes, axis=1), target, ransacReprojThreshold=_MAX_INLIER_ERROR, maxIters=100
        )
        if transform is None or inliers.sum() <= best[0]:
            continue
        if 1 / _MAX_SCALE < np.hypot(*transform[0, :2]) < _MAX_SCALE:
            is_inlier = inliers[:, 0] > 0
            points = np.column_stack([source, np.ones(len(source))])[is_inlier]
            best = len(points), np.linalg.lstsq(points, target[is_inlier])[0].T
    return best


def _correlate_maps(first: np.ndarray, second: np.ndarray, transform: np.ndarray) -> float:
    """The lower quartile of the correlation in the blocks where the aligned vessel maps overlap.
    A copy agrees in nearly every block, and an artefact in few."""
    ratio, linear = MAP_SIZE / VIEW_SIZE, transform[:, :2]
    origin = (ratio - 1) / 2  # the map coordinate of the view's first pixel
    translation = ratio * transform[:, 2] + origin * (1 - linear.sum(axis=1))
    map_transform = np.column_stack([linear, translation])
    aligned = cv2.warpAffine(_unpack_map(first), map_transform, (MAP_SIZE, MAP_SIZE))
    target = _unpack_map(second)
    products = np.dstack([aligned * target, (aligned * target) ** 2, aligned * target != 0])
    blocks = cv2.resize(products, (_BLOCKS_PER_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    covariance, variance, overlap = blocks[blocks[..., 2] > 0.3].T
    if len(overlap) < _MIN_BLOCK_COUNT:
        return 0
    return float(np.sort(covariance / np.sqrt(variance * overlap))[len(overlap) // 4])


def _unpack_map(packed: np.ndarray) -> np.ndarray:
    """1 or -1 within the retina, and 0 outside it and along its rim."""
    bits = np.unpackbits(packed).reshape(MAP_SIZE, MAP_SIZE)
    mask = cv2.fillConvexPoly(np.zeros_like(bits), cv2.convexHull(cv2.findNonZero(bits)), (1,))
    return (2 * bits.astype(np.float32) - 1) * cv2.erode(mask, np.ones((5, 5), np.uint8))
