"""What makes tokens interchangeable. Tokens of different identities never share a cache."""

import re
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any

from tmask_cache.files import digest
from tmask_cache.settings import Encoding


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

    @property
    def fingerprint(self) -> str:
        return digest({**asdict(self), "backbone": None})

    @property
    def name(self) -> str:
        readable = re.sub(r"[^A-Za-z0-9]+", "-", PurePath(self.backbone).name).strip("-")[:48] or "model"
        return f"{readable}-{self.image_size}-{self.fingerprint[:8]}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(**{name: getattr(self, name) for name in Encoding.model_fields})

    def matches(self, settings: dict[str, Any]) -> bool:
        return all(getattr(self, name) == value for name, value in settings.items())

    def summary(self) -> str:
        return f"{self.backbone}, {self.image_size} px, {self.fit}, {self.precision}, stored as {self.storage}"
