"""Detect paths that reach one file through symbolic links, hard links or bind mounts."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

from drpipe.datasets.walk import File
from drpipe.sources.files import split_location
from drpipe.sources.filesystems import is_url

Attributes = tuple[str, ...]  # what a table or directory states about a path; "" is unstated


def get_file_id(file: File) -> Hashable:
    """A value that is equal for all paths to one file or archive member."""
    path, member = split_location(file.location)
    if is_url(path):  # an object store has no links
        return file.location
    try:
        status = os.stat(path)  # noqa: PTH116 (building a Path costs more than the call)
    except OSError:
        return file.location  # reading the file reports the error
    # Some network file systems report inode 0 for every file.
    return status.st_dev, status.st_ino or os.path.realpath(path), member


def find_aliases(files: Iterable[File], attributes: Mapping[File, Attributes]) -> set[File]:
    """The paths that repeat another path's file and add no attribute to it.

    Content-addressed stores (git-annex, DVC) link different images with equal bytes to one
    inode, so a path with another file name is an alias only if it links to a listed file.
    """
    paths_by_id = defaultdict(list)
    for file in files:
        paths_by_id[get_file_id(file)].append(file)
    aliases = set()
    for paths in (paths for paths in paths_by_id.values() if len(paths) > 1):
        linked = {file for file in paths if _has_symlink(file)}
        paths.sort(key=lambda file: (-sum(map(bool, attributes.get(file, ()))), file in linked))
        kept: list[File] = []
        for file in paths:
            if any(
                (file.name == other.name or (file in linked) != (other in linked))
                and _is_subset(attributes.get(file, ()), attributes.get(other, ()))
                for other in kept
            ):
                aliases.add(file)
            else:
                kept.append(file)
    return aliases


def _has_symlink(file: File) -> bool:
    path = Path(split_location(file.location)[0])
    return path.resolve() != path


def _is_subset(first: Attributes, second: Attributes) -> bool:
    return all(value in ("", other) for value, other in zip(first, second, strict=False))
