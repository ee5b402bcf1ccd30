"""Starting weights for the networks that train whole: read without running code, and held to the network's shapes."""

import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tmask_cache.errors import UserError, some

Weights = dict[str, Tensor]


def read_weights(path: Path) -> Weights:
    """A state dict, bare or inside a training checkpoint."""
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # Safetensors. The Hub's cache stores files without their suffix.
                return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, EOFError, LookupError, RuntimeError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(
            f"{path} is damaged, is no file of weights, or holds Python objects, which are never loaded. Give a "
            ".safetensors file, or a state dict saved by torch.save."
        ) from error
    for key in ("state_dict", "model"):
        content = content.get(key, content) if isinstance(content, Mapping) else {}
    items = content.items() if isinstance(content, Mapping) else ()
    return {str(name).removeprefix("module."): value for name, value in items if isinstance(value, Tensor)}


def timm_weights(model: str) -> Weights:
    from huggingface_hub import hf_hub_download

    return read_weights(Path(hf_hub_download(f"timm/{model}", "model.safetensors")))


def check_fit(found: Weights, needed: Weights, what: str, layouts: str) -> None:
    """Tensors to spare are refused too: a deeper model's first blocks have the right shapes."""
    shared = [name for name in needed if name in found]
    misshapen = [
        f"{name} is {list(found[name].shape)}, not {list(needed[name].shape)}"
        for name in shared
        if found[name].shape != needed[name].shape
    ]
    faults = {
        "Of the wrong shape": misshapen,
        "Missing": [name for name in needed if name not in found],
        "Unknown": [name for name in found if name not in needed],
        "Not finite": [name for name in shared if not found[name].isfinite().all()],
    }
    if listed := [f"{kind}: {some(names, 2, '; ')}." for kind, names in faults.items() if names]:
        raise UserError(f"{what}. {' '.join(listed)} Give {layouts}.")
