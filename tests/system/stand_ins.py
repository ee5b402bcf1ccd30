"""GPUs as PyTorch reports them, for machines that have none."""

from types import SimpleNamespace

import torch

GIB = 2**30


def pretend_cuda(monkeypatch, capabilities, gib=24, built="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", cuda="13.0"):
    """Cards of these compute capabilities, times ten. Returns their memory, which a test may change."""
    memory = SimpleNamespace(free=(gib - 0.5) * GIB, reserved=0, fraction=1.0)
    answers = {
        "is_available": lambda: bool(capabilities),
        "device_count": lambda: len(capabilities),
        "get_arch_list": built.split,
        "get_device_capability": lambda device: divmod(capabilities[device.index], 10),
        "get_device_name": lambda device: "Card",
        "get_device_properties": lambda device: SimpleNamespace(name="Card", total_memory=gib * GIB),
        "set_device": lambda device: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device: (memory.free, gib * GIB),
        "memory_reserved": lambda device: memory.reserved,
        "get_per_process_memory_fraction": lambda device: memory.fraction,
        "set_per_process_memory_fraction": lambda fraction, device: setattr(memory, "fraction", fraction),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return memory
