"""Devices, number types and copies between them."""

import functools
import re
import warnings
from collections.abc import Callable

import numpy as np
import torch

from tmask_cache.errors import UserError
from tmask_cache.system import nvidia

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CLUSTER_GPU = torch.device("cuda")
"""A GPU on another machine, to plan for. `choose_device` never gives this: its GPUs have a number."""


def _gpus() -> list[str]:
    return [f"cuda:{number}" for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]


def _unusable(cause: str, capability: int | None = None) -> UserError:
    return UserError(
        f"{cause} {nvidia.remedy(torch.version.cuda, capability)}\n"
        "To run on the CPU instead, which is far slower, give --device cpu or set CUDA_VISIBLE_DEVICES to nothing."
    )


def _check_kernels(device: torch.device) -> None:
    """Compiled code (sm) runs on later cards of its major version, and portable code (compute) on any later card."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch says the same at length, and goes on.
        major, minor = torch.cuda.get_device_capability(device)
    card, built = 10 * major + minor, re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if built and not any(int(code) <= card and (form == "compute" or int(code) // 10 == major) for form, code in built):
        raise _unusable(
            f"PyTorch {torch.__version__} has no kernels for {device}, "
            f"a {torch.cuda.get_device_name(device)} of compute capability {major}.{minor}.",
            card,
        )


def choose_device(name: str = "auto") -> torch.device:
    """The named device, or for `auto` the first of CUDA, MPS and CPU. A GPU that cannot be used is an error."""
    if name == "cpu":
        return torch.device("cpu")
    gpus = _gpus()
    if not gpus and name.startswith(("auto", "cuda")) and nvidia.card_present():
        why = f"cannot start CUDA {torch.version.cuda} on it" if torch.version.cuda else "was built without CUDA"
        raise _unusable(f"This machine has an NVIDIA GPU, but PyTorch {torch.__version__} {why}.")
    present = gpus + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        raise UserError(f"There is no device {name!r} here. Give --device one of: auto, {', '.join(present)}.")
    if wanted in gpus:
        _check_kernels(torch.device(wanted))
        # Newer versions hand some products to Triton, which crashes without a C compiler and Python's headers.
        # TORCH_DISABLE_NATIVE_JIT would come too late: it is read when PyTorch is imported.
        if overrides := getattr(torch.backends, "python_native", None):
            overrides.disable_operations("bmm")
    return torch.device(wanted)


def choose_devices(names: list[str]) -> list[torch.device]:
    """`all` is every CUDA device, or what `auto` gives where there is none."""
    return [choose_device(name) for name in ((_gpus() or ["auto"]) if names == ["all"] else names)]


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 matrix units. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return device == CLUSTER_GPU or torch.cuda.get_device_capability(device)[0] >= 8
    units = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and units


def native_precision(precision: str, device: torch.device) -> str:
    """A 16-bit type that the device would only emulate gives way to float32, which is then faster and no less exact."""
    native = {"float32": True, "bfloat16": has_bfloat16(device), "float16": device.type != "cpu"}
    return precision if native[precision] else "float32"


def training_precision(asked: str, device: torch.device) -> str:
    if asked != "auto":
        return asked
    return "bfloat16" if has_bfloat16(device) else "float32"


def backbone_precision(asked: str, device: torch.device) -> str:
    """On a GPU float16 is as fast as bfloat16 and closer to float32; without gradients its range is enough."""
    return "float16" if asked == "auto" and device.type != "cpu" else training_precision(asked, device)


def out_of_memory(error: BaseException) -> bool:
    """Only PyTorch's CUDA allocator raises OutOfMemoryError. The driver, cuBLAS, MPS and the CPU say it in words."""
    words = "out of memory|can't allocate memory|STATUS_ALLOC_FAILED"
    worded = type(error) in (RuntimeError, torch.AcceleratorError) and re.search(words, str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(worded)


def usable_from_threads(device: torch.device) -> bool:
    """MPS aborts the process when two threads use it, so only the computing thread may copy to it."""
    return device.type in ("cpu", "cuda")


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory for data on its way to or from `device`, pinned where that lets a copy overlap computing."""
    return torch.empty(shape, dtype=dtype, pin_memory=device.type == "cuda")


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all copies: PyTorch reuses freed device memory only on the stream that took it."""
    return torch.cuda.Stream(device)


def made_aside(make: Callable[[], torch.Tensor], device: torch.device) -> torch.Tensor:
    """Run `make`, which builds a tensor on the device from finished data.

    On CUDA it runs on a stream of its own, from any thread, so that it and the default stream never wait for each
    other. The tensor is complete on return, and whatever `make` read may then be freed.
    """
    if device.type != "cuda":
        return make()
    stream = _upload_stream(device)
    # A new thread's current device is the first GPU. Leaving the stream's context alone would open that one too.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        tensor = make()
        # Else its memory would go to the next upload as soon as it is freed, while queued work still reads it.
        tensor.record_stream(torch.cuda.default_stream(device))
        stream.synchronize()
    return tensor


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device, as `made_aside` does. See `usable_from_threads`."""
    return made_aside(lambda: tensor.to(device, non_blocking=device.type == "cuda"), device)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A small array, such as indices, without waiting for the work that a CUDA device has queued."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
