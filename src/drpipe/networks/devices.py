"""Selection of the device and floating-point precision for networks. torch takes seconds to import,
so a machine without a GPU driver is described without it."""

import ctypes
import logging
import os
import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@cache
def _has_gpu_driver() -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return Path("/dev/kfd").exists()  # AMD's, whose GPUs torch presents as CUDA devices


@cache
def _has_bfloat16_instructions() -> bool:
    return (info := Path("/proc/cpuinfo")).exists() and "avx512_bf16" in info.read_text()


def _get_min_capability() -> tuple[int, int]:
    """The lowest compute capability for which the installed torch has kernels."""
    import torch

    architectures = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return divmod(min(map(int, architectures), default=0), 10)


def list_usable_gpus() -> list[int]:
    """CUDA indices. `device_count()` also counts GPUs whose driver or architecture is too old."""
    if not _has_gpu_driver():
        return []
    import torch

    with warnings.catch_warnings(action="ignore"):  # `describe_device` reports the cause
        if not torch.cuda.is_available():
            return []
        return [
            index
            for index in range(torch.cuda.device_count())
            if torch.cuda.get_device_capability(index) >= _get_min_capability()
        ]


def get_device() -> "torch.device":
    import torch

    indices = list_usable_gpus()
    return torch.device("cuda", indices[0]) if indices else torch.device("cpu")


def count_gpus() -> int:
    return len(list_usable_gpus())


def get_precision() -> str:
    """bfloat16 where the hardware computes in it; emulating it is slower than float32."""
    if configured := os.environ.get("DRPIPE_PRECISION"):
        return configured
    if indices := list_usable_gpus():
        import torch

        major, _ = min(map(torch.cuda.get_device_capability, indices))
        return "bfloat16" if major >= 8 else "float16"
    return "bfloat16" if _has_bfloat16_instructions() else "float32"


def explain_unusable_gpus() -> str | None:
    """Why a GPU of this machine is not used, and the fix. None if there is no such GPU."""
    if not _has_gpu_driver():
        return None
    import torch

    unusable = sorted({*range(torch.cuda.device_count())} - {*list_usable_gpus()})
    if not unusable:
        return None
    if not torch.cuda.is_available():
        return (
            f"the NVIDIA driver cannot run CUDA {torch.version.cuda}, which torch "
            f"{torch.__version__} needs. Update the driver, or install a torch built for it"
        )
    names = ", ".join(map(torch.cuda.get_device_name, unusable))
    return (
        f"torch {torch.__version__} needs compute capability "
        f"{'.'.join(map(str, _get_min_capability()))}, which {names} lacks. "
        "Install a torch built for an older CUDA"
    )


def describe_device() -> str:
    """The devices and precision in use, with the reason if a GPU is not among them."""
    if not _has_gpu_driver():
        return f"CPU, {get_precision()} (no GPU driver found)"
    import torch

    names = ", ".join(map(torch.cuda.get_device_name, list_usable_gpus()))
    reason = explain_unusable_gpus()
    if not (names or reason):
        reason = "no GPU found" if torch.backends.cuda.is_built() else "torch is a CPU-only build"
    return f"{names or 'CPU'}, {get_precision()}" + (f" ({reason})" if reason else "")


@cache
def _warn_once_about_unusable_gpus() -> None:
    if explain_unusable_gpus():
        logging.getLogger("drpipe").warning("Device: %s.", describe_device())


def activate_device() -> "torch.device":
    """Returns `get_device()`, after configuring this process to run networks on it."""
    import torch

    _warn_once_about_unusable_gpus()
    if (device := get_device()).type == "cuda":
        torch.cuda.set_device(device)
        disable_triton_operators()
    return device


def disable_triton_operators() -> None:
    """Recent torch sends outer products, such as the gradient of pooling's mean, to a Triton
    kernel. Triton needs a C compiler at run time, and cuBLAS does not."""
    import torch

    if python_native := getattr(torch.backends, "python_native", None):
        python_native.triton.enabled = False
