"""Execution settings. Read from the environment, and never part of a recipe."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from drpipe.errors import InputError
from drpipe.spec import compute_digest
from drpipe.storage import is_local

WORKER_BYTES = 2 * 2**30  # torch, a backbone and a batch
TLS_FILES = ("ca.crt", "tls.crt", "tls.key")  # as in a Kubernetes TLS secret


def _get_default_worker_count() -> int:
    from dask.system import CPU_COUNT  # respects affinity and container limits
    from distributed.system import MEMORY_LIMIT

    return max(1, min(CPU_COUNT, MEMORY_LIMIT // WORKER_BYTES - 1))


def _get_count(variable: str) -> int | None:
    if (text := os.environ.get(variable, "")) and not (text.isdecimal() and int(text) > 0):
        raise InputError(f"{variable} is {text!r}. Set it to a number from 1 up.")
    return int(text) if text else None


def _get_dask_tls_directory(address: str | None) -> Path | None:
    if not (address and (directory := os.environ.get("DRPIPE_DASK_TLS"))):
        return None
    if not address.startswith("tls://"):
        raise InputError("DRPIPE_DASK_TLS is set, so DRPIPE_DASK_ADDRESS must start with tls://.")
    path = Path(directory).expanduser().resolve()
    if missing := [name for name in TLS_FILES if not os.access(path / name, os.R_OK)]:
        raise InputError(
            f"Cannot read {', '.join(missing)} in {path}. "
            f"Set DRPIPE_DASK_TLS to a directory that contains {', '.join(TLS_FILES)}."
        )
    return path


def _get_ray_address() -> str | None:
    """For some other values Ray would start a head node, without drpipe's safeguards."""
    address = os.environ.get("DRPIPE_RAY_ADDRESS") or None
    if address and not re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):[0-9]{1,5}", address):
        raise InputError(
            f"DRPIPE_RAY_ADDRESS is {address!r}. Set it to the head node's HOST:PORT, as given to "
            "`ray start --address`, or unset it."
        )
    return address


@dataclass(frozen=True)
class Settings:
    dask_address: str | None
    ray_address: str | None
    requested_worker_count: int | None
    dask_tls: Path | None = None
    train_worker_count: int | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        if os.environ.get("DRPIPE_PRECISION", "") not in ("", "float32", "bfloat16", "float16"):
            raise InputError("Set DRPIPE_PRECISION to float32, bfloat16 or float16, or unset it.")
        dask_address = os.environ.get("DRPIPE_DASK_ADDRESS") or None
        return cls(
            dask_address,
            _get_ray_address(),
            _get_count("DRPIPE_WORKERS"),
            _get_dask_tls_directory(dask_address),
            _get_count("DRPIPE_TRAIN_WORKERS"),
        )

    @property
    def workers(self) -> int:
        return self.requested_worker_count or _get_default_worker_count()


def locate_state_directory(workspace: UPath) -> Path:
    """A private local directory for the embedded engines' database and logs."""
    if is_local(workspace):
        return Path(workspace.path) / "engines"
    return Path.home() / ".cache" / "drpipe" / compute_digest(str(workspace))


def get_state_directory(workspace: UPath) -> Path:
    """Creates it if necessary."""
    (directory := locate_state_directory(workspace)).mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
