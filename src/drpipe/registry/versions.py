"""Immutable versions and their aliases.

A version's files are written first, and it exists once its numbered manifest does. An alias is a
journal of moves, whose last entry is current.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from upath import UPath

from drpipe import bundle
from drpipe.bundle import DamagedModelError
from drpipe.errors import InputError
from drpipe.registry.aliases import CHAMPION, ROLLBACK_REASON, Alias, Move, Stack, get_timestamp
from drpipe.registry.records import NumberedFiles, Records
from drpipe.storage import list_children, write_atomic

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"


def check_name(name: str, kind: str = "model") -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InputError(
            f"{name!r} cannot name a {kind}. Use up to 64 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit."
        )
    return name


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    directory: UPath
    manifest: bundle.Manifest

    def __str__(self) -> str:
        return f"{self.name}:{self.number}"

    def read_files(self) -> dict[str, bytes]:
        """Every file, checked against the manifest."""
        return bundle.read_verified_files(
            self.manifest,
            lambda name: (self.directory / name).read_bytes(),
            str(self),
            f"{self.directory}/",
        )


class ModelRegistry:
    """The versions and aliases of one model name."""

    def __init__(self, workspace: UPath, name: str) -> None:
        self.name, self.directory = name, workspace / "models" / check_name(name)
        self._manifests = Records(self.directory, "manifests")
        self._tombstones = NumberedFiles(self.directory / "deleted", ".json")

    def get_last_number(self) -> int:
        """Counts deleted versions and missing manifests, so that no number is ever reused."""
        targets = [self._get_alias(name).find_highest_version() for name in self.list_aliases()]
        return max([self._manifests.get_last_number(), *targets])

    def list_numbers(self) -> list[int]:
        """Of the versions that are not deleted, even if their manifest is missing."""
        return sorted({*range(1, self.get_last_number() + 1)} - self._tombstones.list_numbers())

    def mark_deleted(self, number: int) -> None:
        record = bundle.dump_record({"version": number, "time": get_timestamp()})
        write_atomic(self._tombstones.get_path(number), record)

    def read_versions(self, numbers: Iterable[int]) -> dict[int, Version | DamagedModelError]:
        manifests = self._manifests.entries.read_files(numbers)
        if deleted := manifests.keys() & self._tombstones.list_numbers():
            raise InputError(f"{self.name}:{min(deleted)} was deleted.")
        if missing := {number for number, data in manifests.items() if data is None}:
            known = self.list_numbers()
            if unknown := missing - set(known):
                raise InputError(
                    f"{self.name} has no version {min(unknown)}. "
                    f"Its latest is {max(known, default=0)}."
                )
        versions: dict[int, Version | DamagedModelError] = {}
        for number, data in manifests.items():
            try:
                versions[number] = self._parse_manifest(number, data)
            except DamagedModelError as error:
                versions[number] = error
        return versions

    def _parse_manifest(self, number: int, data: bytes | None) -> Version:
        title, path = f"{self.name}:{number}", str(self._manifests.entries.get_path(number))
        if data is None:
            raise DamagedModelError(title, f"its manifest {path} is missing")
        manifest = bundle.parse_manifest(data, title, path)
        if manifest["version"] != number:
            raise DamagedModelError(title, f"{path} describes version {manifest['version']}")
        return Version(self.name, number, self.directory / manifest["folder"], manifest)

    def get_version(self, number: int) -> Version:
        if isinstance(version := self.read_versions([number])[number], DamagedModelError):
            raise version
        return version

    def _find_intact(self, numbers: Iterable[int]) -> Version | None:
        versions = (self.read_versions([number])[number] for number in numbers)
        return next((version for version in versions if isinstance(version, Version)), None)

    def get_latest(self) -> Version | None:
        """None if the latest manifest is damaged: no earlier version may substitute for it."""
        return self._find_intact(self.list_numbers()[-1:])

    def get_task(self) -> str | None:
        """The task that all versions share, from any intact manifest."""
        version = self._find_intact(reversed(self.list_numbers()))
        return version.manifest["task"] if version else None

    def _find_registration(self, idempotency_key: str, numbers: list[int]) -> Version | None:
        manifests = self._manifests.entries.read_files(numbers).items()
        return self._find_intact(
            n for n, data in manifests if idempotency_key.encode() in (data or b"")
        )

    def register(
        self,
        build_files: Callable[[int], dict[str, bytes]],
        facts: dict,
        idempotency_key: str | None = None,
    ) -> Version:
        """`build_files` is given the version's number. If a version was registered with
        `idempotency_key`, a hexadecimal digest, that version is returned and none is added."""
        key = idempotency_key or uuid.uuid4().hex[:24]
        while True:
            number = self.get_last_number() + 1  # first: a concurrent retry then conflicts
            if idempotency_key and (version := self._find_registration(key, self.list_numbers())):
                break
            directory = f"{number}-{key[:16]}-{uuid.uuid4().hex[:4]}"
            bundle.write_files(self.directory / directory, files := build_files(number))
            identity = {"name": self.name, "version": number, "folder": directory}
            identity |= {"created": get_timestamp(), "idempotency_key": key}
            if self._manifests.create_entry(number, bundle.build_manifest(files, identity | facts)):
                version = self.get_version(number)
                break
        for path in self.directory.fs.ls(self.directory.path, detail=False):
            name = path.rpartition("/")[2]
            if f"-{key[:16]}-" in name and name != version.directory.name:  # an abandoned attempt
                self.directory.fs.rm(path, recursive=True)
        self.write_missing_receipts()
        return version

    def write_missing_receipts(self) -> None:
        """Protects format 1 records, and those whose writer was interrupted."""
        last_numbers = sorted(self._manifests.entries.list_numbers())[-1:]
        self._manifests.write_receipts({*last_numbers} - self._manifests.receipts.list_numbers())
        for name in self.list_aliases():
            self._get_alias(name).write_missing_receipts()

    def _get_alias(self, name: str) -> Alias:
        return Alias(self.directory, check_name(name, "alias"))

    def list_aliases(self) -> list[str]:
        parents = self.directory / "aliases", self.directory / "receipts" / "aliases"
        names = {directory.name for parent in parents for directory in list_children(parent)}
        return sorted(name for name in names if re.fullmatch(NAME_PATTERN, name))

    def list_moves(self, alias: str = CHAMPION) -> list[Move]:
        """Each has `version`, `time`, `reason` and `stack`, oldest first."""
        return self._get_alias(alias).read_moves()

    def get_target(self, alias: str = CHAMPION) -> int | None:
        return stack[-1] if (stack := self._get_alias(alias).read_stack()) else None

    def get_aliases(self) -> dict[str, int]:
        return {name: number for name in self.list_aliases() if (number := self.get_target(name))}

    def group_aliases(
        self, problems: list[str] | None = None
    ) -> defaultdict[int | None, list[str]]:
        """Alias names by version number. A damaged alias is left out, and added to `problems`."""
        names = defaultdict(list)
        for name in self.list_aliases():
            try:
                names[self.get_target(name)].append(name)
            except DamagedModelError as error:
                if problems is not None:
                    problems.append(str(error))
        return names

    def _move_alias(
        self,
        alias: str,
        reason: str,
        update_stack: Callable[[Stack], Stack | None],
        *,
        repair: bool = False,
    ) -> int | None:
        def update_and_verify(stack: Stack) -> Stack | None:
            if updated := update_stack(stack):
                self.get_version(updated[-1]).read_files()  # never point at a damaged version
            return updated

        return self._get_alias(alias).append_move(reason, update_and_verify, repair=repair)

    def promote(self, number: int, reason: str, alias: str = CHAMPION) -> None:
        """Also repairs a damaged alias, from its last intact entry."""
        self._move_alias(
            alias,
            reason,
            lambda stack: stack if stack[-1:] == [number] else [*stack, number],
            repair=True,
        )

    def replace_champion(self, expected_champion: int | None, number: int, reason: str) -> bool:
        """Promotes only if `expected_champion` is the champion. Idempotent: if `number` has been
        promoted before, it returns True and undoes no later move."""
        if any(move["version"] == number for move in self.list_moves()):
            self._get_alias(CHAMPION).write_missing_receipts()
            return True
        expected_top = [expected_champion] if expected_champion else []
        return bool(
            self._move_alias(
                CHAMPION,
                reason,
                lambda stack: [*stack, number] if stack[-1:] == expected_top else None,
            )
        )

    def rollback(self, alias: str = CHAMPION) -> int:
        def pop_version(stack: Stack) -> Stack:
            deleted = self._tombstones.list_numbers()
            return [number for number in stack[:-1] if number not in deleted]

        if (number := self._move_alias(alias, ROLLBACK_REASON, pop_version)) is None:
            raise InputError(f"{self.name}@{alias} has no earlier version to go back to.")
        return number


def list_model_names(workspace: UPath) -> list[str]:
    names = (directory.name for directory in list_children(workspace / "models"))
    return [
        name
        for name in names
        if re.fullmatch(NAME_PATTERN, name) and ModelRegistry(workspace, name).list_numbers()
    ]


def open_registry(workspace: UPath, name: str) -> ModelRegistry:
    if not (registry := ModelRegistry(workspace, name)).list_numbers():
        known = ", ".join(list_model_names(workspace)) or "none"
        raise InputError(
            f"No model is named {name!r} in {workspace} (models there: {known}). "
            "Check --workspace, or make one with `drpipe train`."
        )
    return registry


def resolve_version(workspace: UPath, reference: str) -> Version:
    """MODEL, MODEL@ALIAS or MODEL:VERSION."""
    pattern = rf"({NAME_PATTERN})(?:@({NAME_PATTERN})|:([0-9]{{1,9}}))?"
    if not (match := re.fullmatch(pattern, reference)):
        raise InputError(f"{reference!r} is no model. Write MODEL, MODEL@ALIAS or MODEL:VERSION.")
    registry, alias = open_registry(workspace, match[1]), match[2] or CHAMPION
    if match[3]:
        return registry.get_version(int(match[3]))
    if (number := registry.get_target(alias)) is None:
        latest = f"{registry.name}:{registry.list_numbers()[-1]}"
        raise InputError(
            f"{registry.name} has no {alias}. Name a version, such as {latest}, "
            f"or run `drpipe models promote {latest}`."
        )
    return registry.get_version(number)
