"""What the networks that train whole have in common."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.backbones.text import values_digest
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.base import IMAGENET, Network, Normalise, Start, linear_head
from tmask_cache.finetune.networks.methods import METHODS, RANDOM
from tmask_cache.finetune.networks.weight_files import Weights, check_fit, read_weights
from tmask_cache.system.files import user_path


class Whole(Network):
    """A `body` that takes the starting weights, and a new linear head."""

    layouts: ClassVar[str]
    """The files that `--weights` takes, for messages."""
    pixel_statistics: ClassVar[tuple[list[float], list[float]]] = IMAGENET

    def __init__(self, start: Start, classes: Sequence[str]) -> None:
        super().__init__(start, classes)
        self.backbone, self.normalise = start.backbone, Normalise(*self.pixel_statistics)
        self.body, width = self.new_body(start.backbone, start.frames, start.image_size)
        if start.weights != RANDOM:
            self.body.load_state_dict(start.loaded)
        self.classifier = linear_head(width, len(classes))

    @staticmethod
    def new_body(backbone: str, frames: int, image_size: int) -> tuple[nn.Module, int]:
        """With random weights, and its embedding's width."""
        raise NotImplementedError

    @staticmethod
    def download(backbone: str, weights: str) -> Weights:
        raise NotImplementedError

    @staticmethod
    def renamed(found: Weights) -> Weights:
        """From any of `layouts` to the body's, without the old head."""
        raise NotImplementedError

    @classmethod
    def checked(cls, method: str, backbone: str, weights: str | None, frames: int, image_size: int) -> Start:
        described = METHODS[method]
        if backbone not in described.backbones:
            raise UserError(f"{method} cannot use the backbone {backbone}. Give {', '.join(described.backbones)}.")
        weights = weights or next(iter(described.weights), None)
        choices = f"Give --weights FILE ({cls.layouts}), or " + " or ".join(
            f"--weights {name}" for name in (*described.weights, RANDOM) if name != weights
        )
        if not weights:
            raise UserError(f"{method} has no weights to download. {choices}.")
        (family,) = described.defaults
        if weights == RANDOM:
            return Start(method, backbone, family, RANDOM, RANDOM, frames, image_size)
        if weights in described.weights:
            try:
                with contextlib.redirect_stdout(sys.stderr):  # torch.hub prints, which would spoil --json.
                    found = cls.download(backbone, weights)
            except Exception as error:  # Each hub's client has errors of its own.
                cause = str(error).strip().partition("\n")[0]
                raise UserError(
                    f"The {weights} weights of {backbone} could not be downloaded: {cause}\n{choices}."
                ) from error
        elif (path := user_path(weights)).is_file():
            weights, found = str(path), read_weights(path)
        else:
            raise UserError(f"There is no file {path}. {choices}.")
        found = {name: value for name, value in cls.renamed(found).items() if "num_batches_tracked" not in name}
        with torch.device("meta"):
            needed = cls.new_body(backbone, frames, image_size)[0].state_dict()
        check_fit(found, needed, f"The weights {weights} do not fit {method} with {backbone}", cls.layouts)
        digest = values_digest(found[name] for name in sorted(found))
        return Start(method, backbone, family, weights, digest, frames, image_size, found)

    @contextlib.contextmanager
    def _repeating(self, function: Callable[..., Tensor]) -> Iterator[None]:
        norms = [part for part in getattr(function, "modules", list)() if isinstance(part, BatchNorm)]
        try:
            for norm in norms:
                norm.repeating = True
            yield
        finally:
            for norm in norms:
                norm.repeating = False


class BatchNorm(nn.Module):
    """PyTorch's, for any number of axes. A checkpointed block's second run leaves the statistics as they are."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, epsilon: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self._epsilon, self.repeating = epsilon, False

    def forward(self, maps: Tensor) -> Tensor:
        # One small clip can shrink to a single value for each channel, which has no variance.
        measure = self.training and maps.numel() > len(self.weight)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.batch_norm(maps, *state, measure, 0.0 if self.repeating else 0.1, self._epsilon)
