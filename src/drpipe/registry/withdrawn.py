"""Which registered versions learned from a withdrawn patient."""

from collections.abc import Set
from contextlib import suppress

from upath import UPath

from drpipe.bundle import DamagedModelError, read_verified_files
from drpipe.datasets.withdrawals import list_withdrawn_hashes
from drpipe.evaluation.overlap import TRAINING_RECORD_FILE, read_training_record
from drpipe.registry.versions import CHAMPION, ModelRegistry, Version


def count_learned_images(version: Version, hashes: Set[str]) -> int | None:
    """How many of `hashes` the version or its reused networks learned from. None if it has no
    intact training record. Reads that file only, as the weights are large."""
    if hashes and (checksum := version.manifest["files"].get(TRAINING_RECORD_FILE)):
        with suppress(DamagedModelError):
            files = read_verified_files(
                {"files": {TRAINING_RECORD_FILE: checksum}},
                lambda name: (version.directory / name).read_bytes(),
                str(version),
            )
            return len(hashes & set(read_training_record(files)["sha256"]))
    return None if hashes else 0


def count_withdrawn_images(workspace: UPath, version: Version) -> int:
    return count_learned_images(version, list_withdrawn_hashes(workspace)) or 0


def count_champion_withdrawn_images(workspace: UPath, registry: ModelRegistry) -> int:
    with suppress(DamagedModelError):  # reported by whatever loads the champion
        if number := registry.get_target():
            return count_withdrawn_images(workspace, registry.get_version(number))
    return 0


def list_withdrawal_warnings(
    workspace: UPath, registry: ModelRegistry, version: Version | None = None
) -> list[str]:
    """About the champion, and about `version` if that is another one."""
    warnings = []
    if count := count_champion_withdrawn_images(workspace, registry):
        warnings.append(
            f"The {CHAMPION}, {registry.name}:{registry.get_target()}, learned from {count:,} "
            "image(s) of withdrawn patients. Train again: the next sound version replaces it."
        )
        if version and version.number == registry.get_target():
            return warnings
    if version and (count := count_withdrawn_images(workspace, version)):
        warnings.append(f"{version} learned from {count:,} image(s) of withdrawn patients.")
    return warnings
