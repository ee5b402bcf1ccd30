"""`load_model`: a backbone, a mask and a probe as one module."""

import av
import numpy as np
import torch
from torch import Tensor, nn

from tmask_cache.backbones.backbone import tokens_of
from tmask_cache.backbones.catalogue import matching_backbone
from tmask_cache.cache.quantise import as_stored
from tmask_cache.cache.regions import Region
from tmask_cache.errors import UserError
from tmask_cache.predict.model import Predictor
from tmask_cache.predict.opening import open_model
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.probes.base import Clips
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import choose_device
from tmask_cache.tmask.distance import token_distances
from tmask_cache.video.pixels import Picture, Resizer


class FramesModel(nn.Module):
    """RGB frames, uint8 [clips, frames, height, width, 3], to logits [clips, classes]. It computes in float32."""

    mean: Tensor
    std: Tensor

    def __init__(self, predictor: Predictor, region: Region | None = None) -> None:
        super().__init__()
        self.card, model = predictor.card, predictor.model(torch.device("cpu"))
        self.classes, self.sampling, self._identity = self.card.classes, self.card.sampling, self.card.backbone
        self.image_size, self.region = self._identity.image_size, region
        self.probe, self.mask = model.probe, model.mask
        # A fine-tuned network reads the pixels itself.
        self._backbone = None if self._identity.is_pixels else matching_backbone(self._identity)
        self.backbone = self._backbone and self._backbone.model
        if self._backbone and self._identity.early_block:
            del self._backbone.layers[self._identity.early_block :]
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(getattr(self._identity, name)), persistent=False)
        self.requires_grad_(False).eval()

    def forward(self, frames: Tensor | np.ndarray) -> Tensor:
        return self.probe(self.clips(self.squares(frames)))

    def squares(self, frames: Tensor | np.ndarray) -> Tensor:
        """Frames at the model's size and on its device, cropped to `region` and fitted as `extract` does it."""
        frames = frames if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))
        shape, size = tuple(frames.shape), self.image_size
        if frames.dtype != torch.uint8 or len(shape) != 5 or (shape[1], shape[4]) != (self.sampling.frames, 3):
            raise UserError(
                f"The frames are {frames.dtype} of shape {shape}. Give RGB as torch.uint8, not normalised, of shape "
                f"(clips, {self.sampling.frames}, height, width, 3)."
            )
        if self.region or shape[2:4] != (size, size):
            resize = Resizer(size, self._identity.encoding.fit)
            pictures = (av.VideoFrame.from_ndarray(rgb, "rgb24") for rgb in frames.flatten(0, 1).cpu().numpy())
            squares = np.stack([resize(Picture(one, region=self.region)) for one in pictures])
            frames = torch.from_numpy(squares).unflatten(0, shape[:2])
        return torch.as_tensor(frames, device=self.mean.device)

    def clips(self, squares: Tensor) -> Clips:
        """What the probe is shown. Nothing here depends on a value or on the number of clips, so it can be traced."""
        if self._backbone is None:
            return Clips(squares)
        identity, images = self._identity, ((squares.float() - self.mean) / self.std).movedim(-1, -3)
        # `Backbone.run` ends its pass with an exception, which tracing cannot follow.
        found: list[Tensor] = []
        with self._backbone.layers[-1].register_forward_hook(lambda *call: found.append(tokens_of(call[-1]))):
            self._backbone.forward(images if identity.by_window else images.flatten(0, 1))
        tokens = self._backbone.norm(found[0])
        steps = self.sampling.frames // identity.tubelet
        tokens = tokens.unflatten(1, (steps, -1)) if identity.by_window else tokens.unflatten(0, (-1, steps))
        patches = tokens[:, :, -identity.patches :]
        if not self.probe.reads_patches:
            summary = tokens[:, :, 0] if tokens.shape[2] > identity.patches else patches.mean(2)
            return Clips(torch.stack([summary, patches.mean(2)], dim=2).mean(1, keepdim=True))
        # The threshold was fitted on stored tokens, whose rounding adds to every distance.
        patches = as_stored(patches, identity.storage)
        if self.mask is None:
            return Clips(patches)
        seeds = patches.new_full(patches.shape[:1], self.card.mask_seed, dtype=torch.int64)
        return Clips(patches, self.mask.keep(patches, token_distances(patches), seeds))


def load_model(
    model: PathLike,
    workspace: PathLike | None = None,
    *,
    device: str = "cpu",
    view: str | None = None,
    backbone: str | None = None,
    trust_code: bool = False,
) -> FramesModel:
    """A run, or a file from `export_model`, as a frozen module from frames to logits.

    `backbone` says where the backbone is now. Only with `trust_code` is a probe or mask imported that a file names.
    Frames are cropped to the region of `view`, by default the training view; "new" leaves them whole.
    """
    opened = open_model(model, workspace, PredictSettings(backbone=backbone, trust_code=trust_code))
    return FramesModel(opened.predictor, opened.predictor.card.region(view)).to(choose_device(device))
