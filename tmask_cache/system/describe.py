"""Which device a command will use, and why. Where there is plainly no GPU, the answer does not wait for PyTorch."""

import sys

from tmask_cache.system import nvidia

# AMD's driver, and any GPU under WSL.
_OTHER_GPU_FILES = ("kfd", "dxg")


def describe_device(name: str = "auto") -> str:
    """This never raises: for a device that cannot be used, it gives the cause and the remedy."""
    if name == "cpu":
        return "cpu, as asked"
    no_gpu = "cpu, because " + ("CUDA_VISIBLE_DEVICES hides every GPU" if nvidia.cards_hidden() else "no GPU was found")
    try:
        other = sys.platform != "linux" or any((nvidia.DEVICE_FILES / file).exists() for file in _OTHER_GPU_FILES)
        if name == "auto" and not other and not nvidia.card_present():
            return no_gpu
        import torch

        from tmask_cache.system.hardware import choose_device

        device, why = choose_device(name), "the first GPU" if name == "auto" else "as asked"
        if device.type != "cuda":
            return no_gpu if device.type == "cpu" else f"mps (Apple's GPU), {why}"
        card, count = torch.cuda.get_device_properties(device), torch.cuda.device_count()
        more = f"; extract and sweep use all {count} with --devices all" * (count > 1)
        return f"{device} ({card.name}, {card.total_memory / 2**30:.0f} GiB), {why}{more}"
    except Exception as error:
        return f"none. {error}"
