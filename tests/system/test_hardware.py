import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.system.stand_ins import pretend_cuda
from tmask_cache import UserError
from tmask_cache.system import hardware, nvidia
from tmask_cache.system.describe import describe_device
from tmask_cache.system.hardware import choose_device, choose_devices, native_precision, out_of_memory

GPU = torch.device("cuda:0")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One without cards. Call it to give it an nvidia-smi, which fails on any field that it is not given."""
    for name in ("DEVICE_FILES", "PCI_DEVICES"):
        monkeypatch.setattr(nvidia, name, tmp_path / name)
        (tmp_path / name).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    pretend_cuda(monkeypatch, [])

    def install(**fields):
        cases = "".join(f"--query-gpu={field}) echo {value};; " for field, value in fields.items())
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in {cases}*) echo Failed; exit 6;; esac\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("card", "driver", "cuda", "starts", "said"),
    [
        (
            70,
            "580.65.06",
            "13.0",
            True,
            r"no kernels for cuda:0.* 7\.0(?s:.*)torch==[\d.]+\+cu126 torchvision==.*/cu126",
        ),
        (86, "550.54.14", "13.0", False, r"cannot start CUDA 13\.0(?s:.*)whl/cu126"),
        (89, "590.44", None, False, "built without CUDA(?s:.*)whl/cu130"),
        (120, "570.86", "13.0", False, "version 570. Update it to 580"),
        (None, "470.82", "13.0", False, "version 470. Update it to 580"),
        (35, "470.82", "13.0", False, "get-started"),
        (90, "580.65.06", "13.0", False, "check CUDA_VISIBLE_DEVICES"),
    ],
)
def test_an_unusable_gpu_stops_with_its_remedy(machine, monkeypatch, card, driver, cuda, starts, said):
    machine(name="Card", driver_version=driver, **({"compute_cap": card / 10} if card else {}))
    pretend_cuda(monkeypatch, [card] * starts, cuda=cuda)
    for names in (["auto"], ["all"], ["cuda"]):
        with pytest.raises(UserError, match=said) as caught:
            choose_devices(names)
    assert describe_device() == f"none. {caught.value}"
    assert choose_device("cpu").type == "cpu" and describe_device("cpu") == "cpu, as asked"


@pytest.mark.parametrize(
    ("card", "built", "runs"),
    [
        (89, "sm_86", True),
        (80, "sm_86", False),
        (100, "sm_90a", False),
        (120, "compute_90", True),
        (94, "gfx942", True),
    ],
)
def test_kernels_serve_later_cards_as_cuda_promises(machine, monkeypatch, card, built, runs):
    machine(name="Card")
    pretend_cuda(monkeypatch, [card], built=built)
    assert describe_device().startswith("cuda:0 (Card, 24 GiB), the first GPU" if runs else "none. PyTorch")


@pytest.mark.parametrize("value", ["", "-1", "NoDevFiles"])
def test_hidden_gpus_leave_the_cpu(machine, monkeypatch, value):
    machine(name="Card")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert choose_device().type == "cpu" and "CUDA_VISIBLE_DEVICES" in describe_device()


def test_a_driver_without_cards_leaves_the_cpu_and_a_broken_one_with_a_card_stops(machine):
    machine()
    (nvidia.DEVICE_FILES / "nvidiactl").touch()
    assert choose_device().type == "cpu" and describe_device() == "cpu, because no GPU was found"
    (nvidia.DEVICE_FILES / "nvidia0").touch()
    with pytest.raises(UserError, match="driver does not answer"):
        choose_device()


@pytest.mark.parametrize(("driver", "ours"), [(None, True), ("nouveau", True), ("nvidia", False), ("vfio-pci", False)])
def test_a_card_on_the_bus_counts_unless_it_was_given_to_someone_else(machine, driver, ours):
    card = nvidia.PCI_DEVICES / "0000:01:00.0"
    card.mkdir()
    (card / "vendor").write_text("0x10de\n")
    (card / "class").write_text("0x030200\n")
    if driver:
        (card / "driver").symlink_to(f"../drivers/{driver}")
    assert describe_device().startswith("none. This machine has an NVIDIA GPU" if ours else "cpu")


@pytest.mark.skipif(sys.platform != "linux" or any(map(os.path.exists, ["/dev/kfd", "/dev/dxg"])), reason="needs torch")
def test_no_gpu_is_described_without_loading_torch():
    script = "import sys, tmask_cache.system.describe as d; print(d.describe_device()); print('torch' in sys.modules)"
    said = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert said.startswith(b"cpu") and said.endswith(b"False\n")


def test_choosing_a_gpu_takes_triton_out_of_bmm_though_torch_was_imported_first(machine, monkeypatch):
    def overridden():
        return "_native" in torch._C._dispatch_dump("aten::bmm")

    if overrides := getattr(torch.backends, "python_native", None):
        overrides.enable_operations("bmm")
    if not overridden():
        pytest.skip("this PyTorch has no such override")
    pretend_cuda(monkeypatch, [90])
    assert choose_device() == choose_device("cuda") == GPU and not overridden()


def test_emulated_types_give_way_to_float32(monkeypatch):
    pretend_cuda(monkeypatch, [75, 80])
    devices = GPU, torch.device("cuda:1"), torch.device("mps")
    assert [native_precision("bfloat16", device) for device in devices] == ["float32", "bfloat16", "float32"]
    assert [native_precision("float16", device) for device in (GPU, torch.device("cpu"))] == ["float16", "float32"]


def test_the_cpus_own_refusal_counts_as_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    assert out_of_memory(caught.value) and not out_of_memory(RuntimeError("shapes differ"))


def test_so_do_the_refusals_of_cudas_driver_and_libraries():
    assert out_of_memory(torch.AcceleratorError("CUDA error: out of memory"))
    assert out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"))
    assert not out_of_memory(torch.AcceleratorError("CUDA error: an illegal memory access was encountered"))


def test_a_tensor_made_aside_is_complete_and_reserved_for_the_computing_stream(monkeypatch):
    events = []

    @contextlib.contextmanager
    def on(stream):
        events.append("enter")
        yield
        events.append("leave")

    monkeypatch.setattr(
        hardware, "_upload_stream", lambda _: SimpleNamespace(synchronize=lambda: events.append("wait"))
    )
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: "computing")
    hardware.made_aside(lambda: events.append("make") or SimpleNamespace(record_stream=events.append), GPU)
    assert events == ["enter", "make", "computing", "wait", "leave"]


@pytest.mark.gpu
def test_an_outer_product_needs_no_compiler(tmp_path):
    script = (
        "import torch; from tmask_cache.system.hardware import choose_device;"
        "a = torch.ones(2, 8, 1, device=choose_device('cuda')); assert a.bmm(a.mT).sum() == 128"
    )
    without = {"CC": str(tmp_path / "absent"), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | without, check=True)
