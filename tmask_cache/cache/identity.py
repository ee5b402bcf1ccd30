"""What makes tokens interchangeable. Tokens of different identities never share a cache."""

import re
from dataclasses import asdict, dataclass, fields, replace
from pathlib import PurePath
from typing import Any

from tmask_cache.cache.regions import typed_regions
from tmask_cache.cache.settings import PIXELS, Encoding
from tmask_cache.system.files import digest


def layer_name(block: int | None, blocks: int) -> str:
    """The last block has one name, whether or not its number was given."""
    return f"{'last block' if block in (None, blocks) else f'block {block}'}, after the final LayerNorm"


def stored_regions(encoding: Encoding) -> dict[str, list[float]] | None:
    return {view: list(region) for view, region in encoding.regions.items()} or None


@dataclass(frozen=True)
class Identity:
    backbone: str
    """The name that loads the model. It is not in the fingerprint: the same weights may go by several names."""
    weights: str
    architecture: str
    layer: str
    image_size: int
    fit: str
    mean: list[float]
    std: list[float]
    preprocessing: int
    precision: str
    storage: str
    patches: int
    dim: int
    blocks: int | None = None
    """The backbone's depth. It follows from the weights, so it is not in the fingerprint. Early caches lack it."""
    grey_ranges: dict[str, list[int]] | None = None
    """By view: the 16-bit values that become black and white. They are part of each video's id, and not of the
    fingerprint. None in a cache of format 1, which used the whole range."""
    by_window: bool = False
    """Whether the backbone encodes a window of frames at once. A row is then one time step of one window."""
    tubelet: int = 1
    """Frames in a time step."""
    regions: dict[str, list[float]] | None = None
    """By view: the part of the frame that is kept. It is also part of each video's id."""

    @property
    def region(self) -> tuple[str, ...]:
        """As the setting has them."""
        return typed_regions(self.regions or {})

    @property
    def fingerprint(self) -> str:
        # A field that came later is left out while it has its earlier value.
        idle = {"blocks", "grey_ranges"} | {f.name for f in fields(self) if getattr(self, f.name) == f.default}
        deciding = {name: value for name, value in asdict(self).items() if name not in idle}
        return digest(deciding | {"backbone": None})

    @property
    def is_pixels(self) -> bool:
        """Whether the rows are resized frames. Each pixel then counts as a patch of width 3."""
        return self.architecture == PIXELS

    @property
    def at_any_layer(self) -> str:
        """Equal for identities that differ only in layer."""
        return replace(self, layer="").fingerprint

    @property
    def name(self) -> str:
        readable = re.sub(r"[^A-Za-z0-9]+", "-", PurePath(self.backbone).name).strip("-")[:48] or "model"
        return f"{readable}-{self.image_size}-{self.fingerprint[:8]}"

    @property
    def encoding(self) -> Encoding:
        values = {name: getattr(self, name) for name in Encoding.model_fields}
        return Encoding().changed(**values | {"layer": self.early_block})

    @property
    def early_block(self) -> int | None:
        """The block whose output is stored, from 1, or None for the last."""
        return int(found[1]) if (found := re.match(r"block (\d+)", self.layer)) else None

    @property
    def block(self) -> int | None:
        """The same, with the last block's number where that is known."""
        return self.early_block or self.blocks

    def matches(self, settings: dict[str, Any]) -> bool:
        """Whether these settings of `Encoding` describe it."""
        values = self.encoding.model_dump()
        return all(value == values[name] or (name, value) == ("layer", self.block) for name, value in settings.items())

    def summary(self) -> str:
        picture = ", ".join([f"{self.image_size} px", self.fit, *(f"region {one}" for one in self.region)])
        if self.is_pixels:
            return f"{PIXELS}, {picture}"
        layer = f", layer {self.early_block}" if self.early_block else ""
        return f"{self.backbone}{layer}, {picture}, {self.precision}, stored as {self.storage}"
