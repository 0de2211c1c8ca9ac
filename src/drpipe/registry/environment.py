"""What recreates this Python environment elsewhere: a wheel of drpipe, and pinned requirements."""

import base64
import hashlib
import zipfile
from collections.abc import Iterable
from importlib import import_module, metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# An editable install maps the last two to directories outside the first.
PACKAGES = ("drpipe", "drpipe.flows", "drpipe.tasks")
WHEEL_METADATA = "Wheel-Version: 1.0\nGenerator: drpipe\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(directory: Path) -> Path:
    """Packs the installed drpipe, whose source tree and build tools may be absent."""
    distribution, files = metadata.distribution("drpipe"), dict[str, bytes]()
    for package in PACKAGES:
        root = Path(import_module(package).__path__[0])
        files |= {
            f"{package.replace('.', '/')}/{path.relative_to(root).as_posix()}": path.read_bytes()
            for path in sorted(root.rglob("*"))
            if path.is_file() and "__pycache__" not in path.parts
        }
    info = f"drpipe-{distribution.version}.dist-info"
    texts = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"),
        "entry_points.txt": distribution.read_text("entry_points.txt"),
        "WHEEL": WHEEL_METADATA,
    }
    files |= {f"{info}/{name}": (text or "").encode() for name, text in texts.items()}
    record = [f"{info}/RECORD,,"]
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        record.append(f"{name},sha256={digest},{len(data)}")
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"drpipe-{distribution.version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in (files | {f"{info}/RECORD": "\n".join(record).encode()}).items():
            wheel.writestr(name, data)
    return path


def list_pinned_requirements(names: Iterable[str]) -> list[str]:
    """The installed version of each distribution in `names` and of all that they require, except
    drpipe. A local version such as `+cpu` is dropped, as PyPI has none."""
    pending, visited, versions = [(name, "") for name in names], set(), {}
    while pending:
        name, extra = pending.pop()
        if (key := (canonicalize_name(name), extra)) in visited:
            continue
        visited.add(key)
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:  # left to pip, which resolves it from its dependent
            continue
        versions[str(key[0])] = distribution.version.partition("+")[0]
        for requirement in map(Requirement, distribution.requires or ()):
            if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
                pending += [(requirement.name, option) for option in ("", *requirement.extras)]
    return [f"{name}=={version}" for name, version in sorted(versions.items()) if name != "drpipe"]


def list_providing_distributions(types: Iterable[type]) -> set[str]:
    """The distributions whose plugins define `types`."""
    packages = {kind.__module__.partition(".")[0] for kind in types}
    return {
        entry.dist.name
        for entry in metadata.entry_points(group="drpipe.plugins")
        if entry.dist and entry.module.partition(".")[0] in packages
    }
