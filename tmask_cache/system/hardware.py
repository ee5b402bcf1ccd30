"""Devices, number types and copies between them."""

import functools

import numpy as np
import torch

from tmask_cache.errors import UserError

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CLUSTER_GPU = torch.device("cuda")
"""A GPU on another machine, to plan for. `choose_device` never gives this: its GPUs have a number."""


def _gpus() -> list[str]:
    return [f"cuda:{number}" for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)]


def choose_device(name: str = "auto") -> torch.device:
    """The named device, or for `auto` the first of CUDA, MPS and CPU that this machine has."""
    present = _gpus() + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        raise UserError(f"There is no device {name!r} here. Give --device one of: auto, {', '.join(present)}.")
    return torch.device(wanted)


def choose_devices(names: list[str]) -> list[torch.device]:
    """`all` is every CUDA device, or what `auto` gives where there is none."""
    return [choose_device(name) for name in ((_gpus() or ["auto"]) if names == ["all"] else names)]


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 matrix units. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return device == CLUSTER_GPU or torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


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
    """MPS raises a plain RuntimeError for it."""
    return isinstance(error, torch.OutOfMemoryError) or (type(error) is RuntimeError and "out of memory" in str(error))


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


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to the device. On CUDA, from any thread and without waiting for the computing stream.

    MPS aborts the process when two threads use it, so only the computing thread may copy to it.
    """
    if device.type != "cuda":
        return tensor.to(device)
    stream = _upload_stream(device)
    # A new thread's current device is the first GPU. Leaving the stream's context alone would open that one too.
    with torch.cuda.device(device), torch.cuda.stream(stream):
        copy = tensor.to(device, non_blocking=True)
        copy.record_stream(torch.cuda.default_stream(device))
        stream.synchronize()
    return copy


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def to_device(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """A small array, such as indices, without waiting for the work that a CUDA device has queued."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
