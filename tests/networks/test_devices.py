"""Device selection, with torch's view of the hardware mocked."""

import subprocess
import sys

import pytest
import torch

from drpipe import progress
from drpipe.engines.session import Engines
from drpipe.networks import devices

CAPABILITIES = {"GTX 1080": (6, 1), "T4": (7, 5), "H100": (9, 0)}


@pytest.fixture
def install_gpus(monkeypatch):
    def install(*names, driver_works=True):
        monkeypatch.delenv("DRPIPE_PRECISION", raising=False)
        monkeypatch.setattr(devices, "_has_bfloat16_instructions", lambda: False)
        monkeypatch.setattr(devices, "_has_gpu_driver", lambda: bool(names))
        for attribute, function in {
            "is_available": lambda: bool(names) and driver_works,
            "device_count": lambda: len(names),
            "get_arch_list": lambda: ["sm_75", "sm_90", "sm_120", "compute_120"],
            "get_device_name": names.__getitem__,
            "get_device_capability": lambda index: CAPABILITIES[names[index]],
        }.items():
            monkeypatch.setattr(torch.cuda, attribute, function)

    return install


@pytest.mark.parametrize(
    ("names", "device", "gpu_count", "description"),
    [
        ((), "cpu", 0, "CPU, float32 ("),
        (("H100",), "cuda:0", 1, "H100, bfloat16"),
        (("H100", "T4"), "cuda:0", 2, "H100, T4, float16"),
        (("GTX 1080",), "cpu", 0, "compute capability 7.5, which GTX 1080 lacks"),
        (("GTX 1080", "T4"), "cuda:1", 1, "T4, float16 (torch"),
    ],
)
def test_only_usable_gpus_are_selected(install_gpus, names, device, gpu_count, description):
    install_gpus(*names)
    assert (str(devices.get_device()), devices.count_gpus()) == (device, gpu_count)
    assert description in devices.describe_device()


def test_a_run_reports_that_an_old_driver_leaves_it_on_the_cpu(install_gpus, tmp_path):
    install_gpus("H100", driver_works=False)
    updates = []
    with progress.listen_for_progress(updates.append), Engines(str(tmp_path)) as engines:
        assert (engines.precision, devices.count_gpus()) == ("float32", 0)
    assert updates[-1].stage.startswith("Device: CPU, float32 (the NVIDIA driver cannot run CUDA")


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="no Triton operators")
def test_no_matrix_product_is_dispatched_to_triton():
    script = (
        "import torch; from drpipe.networks.devices import disable_triton_operators;"
        "disable_triton_operators(); print(torch._C._dispatch_dump('aten::bmm'))"
    )
    dispatch_table = subprocess.check_output([sys.executable, "-c", script], text=True)
    cuda_kernel = next(line for line in dispatch_table.splitlines() if line.startswith("CUDA:"))
    assert "RegisterCUDA" in cuda_kernel
