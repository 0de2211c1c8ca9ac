"""Network weights: downloaded once, then identified by their SHA-256."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import quote

from upath import UPath

from drpipe.errors import DrpipeError, InputError
from drpipe.storage import list_children, write_atomic

POINTER_SUFFIX = ".sha256"  # of the workspace files that map a backbone's name to its weights


@dataclass(frozen=True)
class Weights:
    """A safetensors file. Equality depends on `sha256` only, not on `source`."""

    sha256: str
    source: UPath | bytes = field(compare=False, repr=False)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Weights":
        return cls(hashlib.sha256(data).hexdigest(), data)

    def read(self) -> bytes:
        if isinstance(self.source, bytes):
            return self.source
        data = self.source.read_bytes()
        if Weights.from_bytes(data) != self:
            self.source.unlink()
            raise DrpipeError(f"{self.source} was damaged, and is removed. Run the command again.")
        return data

    def copy_to_workspace(self, workspace: UPath) -> "Weights":
        """Returns a reference to the workspace's copy, which workers read without a download."""
        shared = self.in_workspace(workspace, self.sha256)
        if isinstance(shared.source, UPath) and not shared.source.exists():
            write_atomic(shared.source, self.read())
        return shared

    @classmethod
    def in_workspace(cls, workspace: UPath, sha256: str) -> "Weights":
        return cls(sha256, workspace / "weights" / f"{sha256}.safetensors")


def _get_hub_repository(backbone: str) -> str:
    import timm

    try:
        config = timm.get_pretrained_cfg(backbone, allow_unregistered=False)
    except RuntimeError as error:
        raise InputError(
            f"timm has no pretrained backbone {backbone!r}. "
            "Use a name from timm.list_pretrained(), such as resnet18.a1_in1k."
        ) from error
    if not config.hf_hub_id:
        source = f"Download {config.url}, convert it" if config.url else "Convert its weights"
        raise InputError(
            f"timm has no weights for {backbone} on the Hugging Face Hub. {source} to "
            "safetensors and name that file with the `weights` key, or choose another `backbone`."
        )
    return str(config.hf_hub_id)


def find_in_hub_cache(backbone: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(f"timm/{backbone}", "model.safetensors")
    return Path(path) if isinstance(path, str) else None


@cache
def download_weights(backbone: str) -> Path:
    """The pretrained weights' file, downloaded unless it is in the Hugging Face cache."""
    if path := find_in_hub_cache(backbone):
        return path
    from huggingface_hub import hf_hub_download

    repository = _get_hub_repository(backbone)
    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the hub client's errors share no base class
        raise InputError(
            f"Cannot download the weights of {backbone} from huggingface.co "
            f"({type(error).__name__}). Where there is a network, run `drpipe recipes fetch` with "
            "this --workspace, or name a safetensors file with the `weights` key."
        ) from error


def _get_pointer_path(workspace: UPath, backbone: str) -> UPath:
    return workspace / "weights" / (quote(backbone, safe="") + POINTER_SUFFIX)


def _read_pointer(path: UPath) -> str:
    with suppress(FileNotFoundError):
        return path.read_bytes().decode(errors="replace")
    return ""


def list_pretrained_hashes(workspace: UPath) -> set[str]:
    return set(map(_read_pointer, list_children(workspace / "weights", POINTER_SUFFIX)))


def find_in_workspace(workspace: UPath, backbone: str) -> Weights | None:
    """What `share_pretrained` stored for `backbone`. `Weights.read` verifies it."""
    sha256 = _read_pointer(_get_pointer_path(workspace, backbone))
    weights = Weights.in_workspace(workspace, sha256)
    is_stored = sha256.isalnum() and isinstance(weights.source, UPath) and weights.source.exists()
    return weights if is_stored else None


def share_pretrained(backbone: str, file: str | None, workspace: UPath) -> Weights:
    """Copies the weights to `workspace`, for workers and drivers that cannot download them."""
    weights = load_pretrained(backbone, file, workspace).copy_to_workspace(workspace)
    if not file and _read_pointer(path := _get_pointer_path(workspace, backbone)) != weights.sha256:
        write_atomic(path, weights.sha256.encode())
    return weights


def load_pretrained(backbone: str, file: str | None, workspace: UPath | None = None) -> Weights:
    """From `file`, else the Hugging Face cache, else `workspace`, else a download."""
    has_local_copy = bool(file or find_in_hub_cache(backbone))
    if workspace and not has_local_copy and (shared := find_in_workspace(workspace, backbone)):
        return shared
    path = Path(file).expanduser() if file else download_weights(backbone)
    if not path.is_file():
        raise InputError(f"The weights file {path} does not exist. Correct the `weights` key.")
    return Weights.from_bytes(path.read_bytes())
