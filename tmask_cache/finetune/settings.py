"""The settings of `finetune`: those of `train-probe`, less what is about tokens."""

import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from tmask_cache.cache.settings import MAX_IMAGE_SIZE
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.methods import METHODS, method_named
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.settings import BRIGHTNESS, SMALLEST_CROP, TEST_WINDOWS, ProbeSettings, Settings

_WHY_REFUSED = {
    **dict.fromkeys(("probe", "probe_option"), "a network has a head of its own. Give --method, or use `train-probe`"),
    **dict.fromkeys(("mask", "mask_option", "tau", "delta"), "masks are for the cached tokens of `train-probe`"),
    "train_queries": "only the probes step and self-attn sample queries",
    "layer": "a network runs all its blocks",
    "augment": "each epoch draws fresh crops and brightness, which --crop and --brightness set",
}

Location = Annotated[str, BeforeValidator(lambda given: os.fspath(given) if isinstance(given, os.PathLike) else given)]


class NetworkSettings(Settings):
    """What only a network has."""

    method: str = Field(default="st-adapter", examples=list(METHODS), description="The network, and what of it trains.")
    weights: Location | None = Field(
        default=None,
        description="A network starts from this file, or kinetics, imagenet or random. Default: published.",
    )
    image_size: int | None = Field(
        default=None, ge=14, le=MAX_IMAGE_SIZE, description="Choose the pixel cache by its size."
    )
    crop: float = Field(
        default=SMALLEST_CROP, gt=0, le=1, description="Smallest side of a network's training crops. 1: no crops."
    )
    brightness: float = Field(
        default=BRIGHTNESS, ge=0, lt=1, description="A network's training clips get a gain within this of 1. 0: off."
    )
    test_windows: int = Field(
        default=TEST_WINDOWS, ge=2, le=TEST_WINDOWS, description="A network scores a clip on 3 windows, or on 2."
    )


class SweepSettings(NetworkSettings, ProbeSettings):
    """Whatever can replace a pipeline's values."""


class FinetuneSettings(ProbeSettings, NetworkSettings):
    """How one network is trained from a pixel cache."""

    refused = tuple(_WHY_REFUSED)

    backbone: Location | None = Field(
        default=None, description="What the method builds on, as in dinov2-small or swin-t. Default: the paper's."
    )
    cache: str | None = Field(default=None, description="A pixel cache's name or path, where there are several.")
    flip: bool = Field(default=False, description="Mirror half of the training clips.")
    batch_size: int | None = Field(  # type: ignore[assignment]
        default=None, ge=1, description="Clips per update. Default: set per method and backbone."
    )
    lr: float | None = Field(default=None, gt=0, description="Peak learning rate. Default: the method's.")
    weight_decay: float | None = Field(  # type: ignore[assignment]
        default=None, ge=0, description="Decay of weight matrices. Default: the method's."
    )

    @model_validator(mode="after")
    def _for_a_network(self) -> Self:
        method_named(self.method)
        idle: dict[str, Any] = {"mask": "none", "probe_option": {}, "mask_option": {}, "augment": 0}
        for name, value in self.given().items():
            if name in _WHY_REFUSED and value != idle.get(name):
                raise UserError(f"--{name.replace('_', '-')} does not apply to {self.method}: {_WHY_REFUSED[name]}.")
        return self

    def as_for_a_probe(self) -> ProbeSettings:
        """Those that were given, and that a probe has too."""
        return ProbeSettings(**{name: value for name, value in self.given(ProbeSettings).items() if value is not None})

    def as_planned(self) -> RunIdentity:
        """As far as that is known without a cache."""
        backbone, network = self.backbone or METHODS[self.method].backbones[0], {"method": self.method}
        identity = RunIdentity(**self.as_for_a_probe().model_dump())
        return identity.changed(kind="finetuned", probe=self.method, mask="none", backbone=backbone, network=network)
