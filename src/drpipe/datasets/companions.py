"""Finds directories of masks and processed copies by their pixels, when no name reveals them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import combinations

from drpipe.datasets.names import normalize_name, strip_extension
from drpipe.datasets.walk import File
from drpipe.imaging.fingerprint import find_copies
from drpipe.imaging.inspection import Inspection
from drpipe.imaging.preprocess import preprocess_image
from drpipe.sources.files import read_image

SAMPLE_COUNT = 3  # of the names that two directories share; all must agree
MAX_FILES_PER_NAME = 12  # a more frequent name, such as `left`, does not identify a photograph
MAX_DIRECTORY_PAIRS = 100
_INSPECTION_SIZE = 128


def find_companions(files: Iterable[File]) -> set[File]:
    """The files that are masks or processed copies of the same-named files in another directory."""
    by_name = defaultdict(list)
    for file in sorted(files):
        by_name[normalize_name(strip_extension(file.name))].append(file)
    pairs = defaultdict(list)
    for namesakes in by_name.values():
        for pair in combinations(namesakes, 2) if len(namesakes) <= MAX_FILES_PER_NAME else ():
            # Two extensions in one directory count as two directories.
            key = tuple((file.parts[:-1], file.name.rpartition(".")[2].lower()) for file in pair)
            pairs[key].append(pair)
    inspect, companions = cache(_inspect_file), set[File]()
    for key, count in Counter({k: len(v) for k, v in pairs.items()}).most_common(
        MAX_DIRECTORY_PAIRS
    ):
        if count < SAMPLE_COUNT:
            break
        first, *others = pairs[key][:: count // SAMPLE_COUNT][:SAMPLE_COUNT]
        index = _find_derived_index(*map(inspect, first))
        if index is not None and all(
            _find_derived_index(*map(inspect, p)) == index for p in others
        ):
            companions.update(pair[index] for pair in pairs[key])
    return companions


def _inspect_file(file: File) -> Inspection:
    try:
        return preprocess_image(read_image(file.location), _INSPECTION_SIZE)[1]
    except OSError:
        return Inspection(status="unreadable")


def _find_derived_index(first: Inspection, second: Inspection) -> int | None:
    """0 or 1 for the image that is no photograph, or a filtered or smaller copy of the other."""
    statuses = [first.status, second.status]
    if set(statuses) == {"ok", "ungradable"}:
        return statuses.index("ungradable")
    # A Gaussian-filtered crop has other bounds, so its fingerprint cannot be compared.
    is_gaussian = [image.contrast_filter == "gaussian" for image in (first, second)]
    if set(statuses) == {"ok"} and sum(is_gaussian) == 1:
        return is_gaussian.index(True)
    if not find_copies([first.fingerprint, second.fingerprint]):
        return None
    ranks = [(i.contrast_filter == "none", i.width * i.height) for i in (first, second)]
    return None if ranks[0] == ranks[1] else ranks.index(min(ranks))
