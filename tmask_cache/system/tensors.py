"""Safetensors files that carry a checksum of their content."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import google_crc32c
import numpy as np
from safetensors import SafetensorError, safe_open

from tmask_cache.errors import DamagedFile
from tmask_cache.system.files import digest, replacing


def _checksum(tensors: Mapping[str, Any], notes: Mapping[str, str]) -> str:
    def content(tensor: Any) -> np.ndarray:
        array = tensor.float() if "bfloat16" in str(tensor.dtype) else tensor  # NumPy has no such type.
        return np.asarray(array).reshape(-1).view(np.uint8)

    return digest([{name: [*t.shape, google_crc32c.value(content(t))] for name, t in tensors.items()}, notes])


def save_tensors(path: Path, tensors: Mapping[str, Any], **notes: Any) -> None:
    """All NumPy arrays or all PyTorch tensors. `notes` are stored as JSON."""
    save: Any
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        from safetensors.numpy import save

        tensors = {name: np.ascontiguousarray(array) for name, array in tensors.items()}
    else:
        from safetensors.torch import save

        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    texts = {name: json.dumps(value) for name, value in notes.items()}
    # One key, since safetensors writes several in a random order. Python writes, so that a full disk is an OSError.
    described = {"tmask_cache": json.dumps([texts, _checksum(tensors, texts)])}
    with replacing(path) as partial:
        partial.write_bytes(save(tensors, described))


def _described(file: Any) -> tuple[dict[str, str], str | None]:
    """The first release stored its notes as they are, with no checksum."""
    metadata = file.metadata() or {}
    return json.loads(metadata["tmask_cache"]) if "tmask_cache" in metadata else (metadata, None)


def read_note(path: Path, name: str) -> Any:
    """One note, unchecked, without reading the tensors."""
    with safe_open(path, "np") as file:
        return json.loads(_described(file)[0][name])


def load_tensors(path: Path, kind: Literal["np", "pt"], *notes: str) -> tuple[dict[str, Any], list[Any]]:
    """The tensors, and the named notes."""
    try:
        with safe_open(path, kind) as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            texts, checksum = _described(file)
        if checksum not in (None, _checksum(tensors, texts)):
            raise ValueError("it fails its checksum")
        # PyTorch's are mapped from the file, and would change with it.
        return {n: t.clone() if kind == "pt" else t for n, t in tensors.items()}, [json.loads(texts[n]) for n in notes]
    except (OSError, SafetensorError, ValueError, LookupError, TypeError) as error:
        raise DamagedFile(f"{path} is missing or damaged.") from error
