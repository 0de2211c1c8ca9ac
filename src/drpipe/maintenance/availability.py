"""Distinguishes photographs that the user removed from those on a disk that is not mounted."""

import os
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from drpipe.sources.files import get_file_size, split_location
from drpipe.sources.filesystems import is_directory, is_url

Tables = tuple[str, ...]  # the titles of a source's label tables


def _get_container(location: str) -> str:
    """The archive or shard of a member, or the directory of a file."""
    path, member = split_location(location)
    return path if member else posixpath.dirname(path)


def _find_container(location: str) -> str | None:
    """None if `location` is missing."""
    try:
        get_file_size(location)
    except OSError:
        return None
    return _get_container(location)


def _list_ancestors(path: str) -> list[str]:
    """`path` first, and the root directory or the bucket last."""
    ancestors = [path]
    while (parent := posixpath.dirname(ancestors[-1])) != ancestors[-1] and "/" in parent:
        ancestors.append(parent)
    return ancestors


def _find_existing_ancestor(path: str) -> str:
    """`path` itself if it exists, also as a dangling symlink."""
    return next(filter(os.path.lexists, _list_ancestors(path)))


def _list_common_prefix(locations: Iterable[str]) -> None:
    """One listing fills the metadata cache, in place of a request for each object."""
    urls = [path for path, member in map(split_location, locations) if is_url(path) and not member]
    prefix = posixpath.dirname(os.path.commonprefix(urls))  # noqa: RUF071 (keys are strings)
    if is_url(prefix) and len(urls) > 1:
        is_directory(prefix)


@dataclass
class Availability:
    """Content hashes by status. `present` overrides the others: a hash can have many locations."""

    deleted_paths: Sequence[str] = ()  # the user confirms that missing data here was deleted
    present: set[str] = field(default_factory=set)
    removed: set[str] = field(default_factory=set)
    unreachable: dict[str, str] = field(default_factory=dict)  # with its container
    _locations: set[str] = field(default_factory=set)
    # The locations without a label, with the label tables that omit them.
    _unlabelled: dict[str, set[Tables]] = field(default_factory=dict)
    _mounted_containers: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._find_container = cache(_find_container)  # most catalogs list the same locations

    def add_source(
        self, hashes: Mapping[str, str], tables: Tables | None, has_common_root: bool = True
    ) -> set[str]:
        """Classify `hashes`, by location, and return the hashes at locations not added before.

        Add the newest source first, as it overrides what older ones state about a location. An
        empty hash means no label, which overrides only sources with the same `tables`: another
        table may label other images of the same directory.
        """
        if has_common_root:
            _list_common_prefix(hashes)
        containers = set(filter(None, map(self._find_container, hashes)))
        self._mounted_containers |= containers
        ancestors = {ancestor for path in containers for ancestor in _list_ancestors(path)[1:]}
        mounted = self._mounted_containers | (ancestors if has_common_root else set())
        for location in (location for location, sha256 in hashes.items() if not sha256):
            self._unlabelled.setdefault(location, set()).add(tables or ())
        hashes = {location: sha256 for location, sha256 in hashes.items() if sha256}
        new_hashes = {
            location: sha256
            for location, sha256 in hashes.items()
            if location not in self._locations and not self._is_unlabelled(location, tables)
        }
        self._locations.update(new_hashes)
        for location, sha256 in hashes.items():
            is_new = location in new_hashes
            if is_new and self._find_container(location):
                self.present.add(sha256)
            elif sha256 in self.removed or sha256 in self.unreachable:
                continue  # a newer location decides, as the data may have been moved
            elif is_new and not self._is_removed(location, mounted):
                self.unreachable[sha256] = _get_container(location)
            else:  # also if a newer catalog has other content, or no label, for the location
                self.removed.add(sha256)
        return set(new_hashes.values())

    def _is_unlabelled(self, location: str, tables: Tables | None) -> bool:
        omitting_tables = self._unlabelled.get(location, set())
        return bool(omitting_tables) if tables is None else tables in omitting_tables

    def _is_removed(self, location: str, mounted: set[str]) -> bool:
        """A missing directory or an empty mount point contains no other photograph."""
        path = split_location(location)[0]
        is_confirmed = not set(self.deleted_paths).isdisjoint(_list_ancestors(path))
        if is_url(path):  # a prefix ceases to exist with its last object
            return is_confirmed or not mounted.isdisjoint(_list_ancestors(path))
        return is_confirmed or _find_existing_ancestor(path) in mounted

    def get_unreachable_hashes(self) -> set[str]:
        return self.unreachable.keys() - self.present

    def get_unreachable_paths(self, hashes: Iterable[str]) -> list[str]:
        """The highest missing directories, or the empty ones, that should contain `hashes`."""
        paths = set()
        for path in {self.unreachable[sha256] for sha256 in hashes}:
            ancestors = _list_ancestors(path)
            index = 0 if is_url(path) else ancestors.index(_find_existing_ancestor(path))
            paths.add(ancestors[max(index - 1, 0)])
        return sorted(paths)
