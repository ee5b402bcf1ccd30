"""The settings that tell one cache from another."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tmask_cache.cache.regions import Region, checked_regions, parse_regions
from tmask_cache.settings import Fit, Settings

MAX_IMAGE_SIZE = 2048
PIXELS = "pixels"
"""In a backbone's place: the resized frames themselves. Also the name of the array that holds them."""


class Encoding(Settings):
    """How frames become stored tokens. Each combination has a cache of its own."""

    backbone: str = Field(
        default="dinov2-base",
        description="dinov2-small, -base or -large (add -reg for registers), dinov3-small, -base or -large, "
        "siglip2-base, clip-vit-b16, vjepa2-large, hf:ID, open_clip:NAME:PRETRAINED or a folder. "
        "pixels keeps the resized frames.",
    )
    layer: int | None = Field(default=None, ge=1, description="Stop after this block, from 1. Default: the last.")
    image_size: int = Field(default=224, ge=14, le=MAX_IMAGE_SIZE, description="Side of the model's input, in pixels.")
    fit: Fit = Field(default="squash", description="How a frame becomes square. squash and pad keep all of it.")
    region: Annotated[tuple[str, ...], BeforeValidator(checked_regions)] = Field(
        default=(),
        examples=["VIEW=x,y,w,h"],
        description="Crop this view first: left, top, width and height as fractions of the frame; repeatable.",
    )
    storage: Literal["uint8", "float16"] = Field(default="uint8", description="Type of the stored patch tokens.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="Type of the backbone's matrix products."
    )

    @property
    def regions(self) -> dict[str, Region]:
        return parse_regions(self.region)
