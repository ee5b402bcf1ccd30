"""Pixels in, rows of the cache out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tmask_cache.backbones.backbone import Backbone
from tmask_cache.backbones.catalogue import matching_backbone
from tmask_cache.backbones.forward import Forward
from tmask_cache.cache.identity import Identity
from tmask_cache.cache.layout import shard_rows
from tmask_cache.cache.quantise import to_stored
from tmask_cache.system.hardware import DTYPES, host_buffer, out_of_memory
from tmask_cache.system.progress import log

# On a CPU, activations should stay in the processor's cache; a GPU wants all the work it can get.
_TOKENS_PER_BATCH = {"cpu": 1024, "mps": 8192, "cuda": 65536}


class Encoder:
    """Its identities are of one backbone and differ only in layer, so one pass serves them all."""

    def __init__(self, backbone: Backbone, identities: Identity | Sequence[Identity], device: torch.device) -> None:
        self.identities, self.device = _listed(identities), device
        self.identity = identity = self.identities[0]
        if len({replace(other, layer="").fingerprint for other in self.identities}) > 1:
            raise ValueError("The identities of one encoder may differ only in their layer.")
        blocks = [other.early_block or backbone.blocks for other in self.identities]
        self._forward = Forward(backbone, blocks, identity.image_size, DTYPES[identity.precision], device)
        # Every batch is padded to full size, so a shard is cut into equal ones.
        rows, most = shard_rows(identity), max(1, _TOKENS_PER_BATCH[device.type] // identity.patches)
        self._batch = self._forward.lanes * math.ceil(rows / math.ceil(rows / most))
        self._mean, self._std = (255 * torch.tensor(values, device=device) for values in (identity.mean, identity.std))

    @classmethod
    def matching(
        cls, identities: Identity | Sequence[Identity], device: torch.device, backbone: str | None = None
    ) -> "Encoder":
        """Load the model that an existing cache or run was made with, from `backbone` if it has moved."""
        return cls(matching_backbone(_listed(identities)[0], backbone), identities, device)

    def expect(self, rows: int) -> None:
        """Pad to no more than this, for a caller that never has more at once."""
        self._batch = min(self._batch, self._forward.lanes * math.ceil(rows / self._forward.lanes))

    def start(self, pixels: Tensor) -> Callable[[], dict[str, np.ndarray]]:
        """`start_all` for the first identity."""
        finish = self.start_all(pixels)
        return lambda: finish()[0]

    def start_all(self, pixels: Tensor) -> Callable[[], list[dict[str, np.ndarray]]]:
        """Begin on uint8 [frames, height, width, 3]. The result waits for each identity's rows, on any thread.

        Any backbone takes [windows, frames, height, width, 3], and a video backbone only that. The rows are flat.
        """
        if not self.identity.by_window:
            pixels = pixels.flatten(0, -4)
        elif pixels.ndim != 5 or pixels.shape[1] % self.identity.tubelet:
            raise ValueError(f"{self.identity.backbone} encodes whole windows, and was given {tuple(pixels.shape)}.")
        steps = self._steps(pixels)
        layers: list[dict[str, Tensor]] = [{} for _ in self.identities]
        done = 0
        while done < len(pixels):
            at_once = max(1, self._batch // steps)
            try:
                batch = self._encode(pixels[done : done + at_once].to(self.device))
            except RuntimeError as error:
                if at_once == 1 or not out_of_memory(error):
                    raise
                self._batch //= 2
                frames = max(1, self._batch // steps) * steps * self.identity.tubelet
                log.info(f"The device ran out of memory. Going on with {frames} frames at a time.")
                continue
            for stored, arrays in zip(layers, batch, strict=True):
                for name, rows in arrays.items():
                    if name not in stored:
                        stored[name] = host_buffer((len(pixels) * steps, *rows.shape[1:]), rows.dtype, self.device)
                    stored[name][done * steps :][: len(rows)].copy_(rows, non_blocking=self.device.type == "cuda")
            done += at_once
        copied = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None

        def finish() -> list[dict[str, np.ndarray]]:
            if copied is not None:
                copied.synchronize()
            return [{name: rows.numpy() for name, rows in stored.items()} for stored in layers]

        return finish

    def _steps(self, pixels: Tensor) -> int:
        """The rows that come of each frame or window."""
        return pixels.shape[1] // self.identity.tubelet if self.identity.by_window else 1

    def _encode(self, pixels: Tensor) -> list[dict[str, Tensor]]:
        given, full = len(pixels), max(1, self._batch // self._steps(pixels))
        # Kernels are chosen by shape. With every batch full, a frame's tokens do not depend on its neighbours.
        if given < full:
            pixels = torch.cat([pixels, pixels[:1].expand(full - given, *pixels.shape[1:])])
        images = (pixels - self._mean).div_(self._std).movedim(-1, -3)
        return [self._rows(tokens[:given]) for tokens in self._forward(images)]

    def _rows(self, tokens: Tensor) -> dict[str, Tensor]:
        if self.identity.by_window:
            tokens = tokens.reshape(-1, self.identity.patches, self.identity.dim)
        extra = tokens.shape[1] - self.identity.patches
        patches = tokens[:, extra:]
        return to_stored(tokens[:, 0] if extra else patches.mean(1), patches, self.identity.storage)


def _listed(identities: Identity | Sequence[Identity]) -> list[Identity]:
    return [identities] if isinstance(identities, Identity) else list(identities)
