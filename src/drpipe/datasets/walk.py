"""List the files under a path, including the members of archives."""

import re
from collections.abc import Iterator
from itertools import compress
from typing import NamedTuple

from drpipe.errors import InputError, build_missing_path_error, make_printable
from drpipe.sources.archives import ARCHIVE, get_first_part, open_archive
from drpipe.sources.files import (
    get_file_size,
    is_remote,
    make_location,
    map_reads,
    split_location,
)
from drpipe.sources.filesystems import get_filesystem
from drpipe.sources.s3 import cache_metadata
from drpipe.sources.shards import is_parquet, open_shard

# Wider than what can be decoded, so that the rest is rejected with a reason and not overlooked.
IMAGE = re.compile(
    r"\.(jpe?g|jpe|jfif|png|tiff?|bmp|p[pgn]m|dcm|dicom|webp|gif|jp2|j2k|jxl|hei[cf]|avif)$",
    re.IGNORECASE,
)
PACKED = re.compile(r"\.(zip(\.\d{3})?|z\d\d|7z|rar|tar|tgz|gz|bz2|xz)$", re.IGNORECASE)
_SYSTEM_FILE = re.compile(
    r"\.|~\$|(__MACOSX|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found|Thumbs\.db"
    r"|desktop\.ini|DICOMDIR|drpipe-workspace|.*\.heat\.jpg)$",
    re.IGNORECASE,
)


class File(NamedTuple):
    display_path: str  # as the user would write it
    location: str
    parts: tuple[str, ...]  # from the named path down; an archive counts as a directory

    @property
    def name(self) -> str:
        return self.parts[-1]


def _classify_by_name(file: File) -> bool | None:
    """Whether `file` is an image; None if only its content can tell."""
    if IMAGE.search(file.name):
        return True
    path, member = split_location(file.location)
    if member and is_parquet(path):
        return True
    # DICOM exports are often named by a number or a UID alone.
    return None if re.fullmatch(r"[^.]*(\.\d+)*", file.name) else False


def is_image(file: File) -> bool:
    if (result := _classify_by_name(file)) is not None:
        return result
    path, member = split_location(file.location)
    filesystem = get_filesystem(path)
    try:
        filesystem.get_stamp(path)  # raises for a dangling link, which may have held images
        if member:
            return open_archive(path).read_prefix(member, 132)[128:] == b"DICM"
        return filesystem.is_file(path) and filesystem.read_range(path, 128, 4) == b"DICM"
    except OSError:
        return True  # it may be an image, and will be rejected with the reason


def find_images(files: list[File]) -> set[File]:
    """The `files` that satisfy `is_image`. Objects are read concurrently."""
    undecided = [f for f in files if _classify_by_name(f) is None and is_remote(f.location)]
    results = map_reads(is_image, undecided)
    return {*compress(undecided, results), *filter(is_image, set(files).difference(undecided))}


@cache_metadata()
def list_stored_files(path: str) -> list[File]:
    """Every file but hidden and system ones, in an order that depends on names alone. The parts
    of an archive count as one file."""
    filesystem = get_filesystem(path)
    root = filesystem.make_absolute(path)
    if not path or not filesystem.has_entry(root):
        raise build_missing_path_error(path)
    display_path = make_printable(filesystem.normalize_path(path))
    *_, parent_name, name = make_printable(root).split("/")
    if filesystem.is_directory(root):
        return list(_walk_directory(root, display_path, (name,), set()))
    parts = (name,) if ARCHIVE.search(name) else (parent_name, name)
    return [File(get_first_part(display_path), make_location(get_first_part(root)), parts)]


@cache_metadata()
def list_files(path: str) -> list[File]:
    """The stored files, with each archive replaced by its members."""
    files: list[File] = []
    for file in (stored_files := list_stored_files(path)):
        files += _walk_archive(file) if ARCHIVE.search(file.name) else [file]
        files += _list_embedded_images(file)
    return _drop_unpacked_members(files) if len(stored_files) > 1 else files


def _is_workspace(path: str) -> bool:
    """A workspace in S3 has no `engines` directory."""
    filesystem = get_filesystem(path)
    return filesystem.is_directory(f"{path}/catalogs") and (
        filesystem.is_directory(f"{path}/engines")
        or filesystem.is_file(f"{path}/catalogs/hashes.parquet")
    )


def _walk_directory(
    path: str, display_path: str, parts: tuple[str, ...], ancestors: set[str]
) -> Iterator[File]:
    filesystem = get_filesystem(path)
    if (resolved := filesystem.resolve_links(path)) in ancestors:  # a symlink cycle
        return
    if ancestors and _is_workspace(path):
        return
    try:
        entries = filesystem.scan_directory(path)
    except OSError as error:
        raise InputError(
            f"Cannot list {display_path}: {error.strerror}. Check its permissions."
        ) from None
    archives, prefix = set(), "/" if path == "/" else f"{path}/"
    for entry_name, is_directory in entries:
        name, entry_path = make_printable(entry_name), prefix + entry_name
        child = f"{display_path}/{name}"
        if _SYSTEM_FILE.match(name):
            continue
        if is_directory:  # `name` is empty between two slashes of an S3 key
            child_parts = (*parts, name) if name else parts
            yield from _walk_directory(entry_path, child, child_parts, ancestors | {resolved})
        elif not ARCHIVE.search(name):
            yield File(child, make_location(entry_path), (*parts, name))
        elif (first_part := get_first_part(entry_path)) not in archives:
            archives.add(first_part)
            yield File(get_first_part(child), make_location(first_part), (*parts, name))


def _walk_archive(file: File) -> Iterator[File]:
    path, display_path = split_location(file.location)[0], file.display_path
    parts = *file.parts[:-1], ARCHIVE.sub("", file.name)
    if path.endswith(".001"):
        _require_every_part(path, display_path)
    try:
        members = open_archive(path).members
    except OSError as error:
        raise InputError(f"Cannot read {display_path}: {error.strerror or error}.") from None
    previous = None
    for name in sorted(member.filename for member in members):
        member_parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")]
        if not member_parts or any(map(_SYSTEM_FILE.match, member_parts)):
            continue
        if name == previous:
            raise InputError(
                f"{display_path} holds two files named {name}. Unpack it and keep one."
            )
        previous = name
        yield File(f"{display_path}/{name}", make_location(path, name), (*parts, *member_parts))


def _list_embedded_images(file: File) -> list[File]:
    """The images in an unzipped Parquet shard, in row order. The shard counts as a directory."""
    path, member = split_location(file.location)
    if member or not is_parquet(path):
        return []
    try:
        get_file_size(file.location)
        names = open_shard(path).members
    except OSError:
        return []  # the file is also read as a table, which reports the error
    return [
        File(
            f"{file.display_path}/{name}",
            make_location(path, name),
            (*file.parts, *name.split("/")),
        )
        for name in names
    ]


def _require_every_part(first_part: str, display_path: str) -> None:
    siblings = get_filesystem(first_part).list_by_prefix(first_part[:-3])
    numbers = {int(path[-3:]) for path in siblings if get_first_part(path) == first_part}
    if missing := [
        f"{display_path[:-3]}{n:03d}" for n in range(1, max(numbers)) if n not in numbers
    ]:
        raise InputError(
            f"{', '.join(missing)} is missing. Download every part into one directory."
        )


def _drop_unpacked_members(files: list[File]) -> list[File]:
    """Drop the archive members that also exist on disk, extracted beside their archive."""
    files_on_disk = {file.parts: file for file in files if not split_location(file.location)[1]}

    def is_unpacked(file: File) -> bool:
        path, member = split_location(file.location)
        if not member or is_parquet(path):
            return False
        archive_index = max(len(file.parts) - member.count("/") - 2, 0)
        duplicate = files_on_disk.get(file.parts) or files_on_disk.get(
            file.parts[:archive_index] + file.parts[archive_index + 1 :]
        )
        try:
            return duplicate is not None and get_file_size(duplicate.location) == get_file_size(
                file.location
            )
        except OSError:
            return False

    return [file for file in files if not is_unpacked(file)]
