"""The settings of `extract`."""

from typing import Any

from pydantic import Field, field_validator

from tmask_cache.cache.settings import Encoding
from tmask_cache.settings import Names, Parts, Sampling, Task


class ExtractSettings(Encoding, Sampling, Task):
    """What `extract` encodes. Encoding and sampling settings that are left out come from the existing cache.

    `backbone` and `layer` each take one value or several. Every backbone gets a cache for every layer.
    """

    backbone: str | tuple[str, ...] = Encoding.model_fields["backbone"].default  # type: ignore[assignment]
    layer: int | tuple[int, ...] | None = None  # type: ignore[assignment]
    cache: str | None = Field(default=None, description="Add to this cache, where there are several.")
    view: Names = Field(default=(), description="View to extract; repeatable. Default: all.")
    part: Parts = Field(default=(), description="train, val or test; repeatable. Default: all.")
    augment: int = Field(default=0, ge=0, le=100, description="Also cache this many variants of each training clip.")
    flip: bool = Field(default=False, description="Let the variants be mirrored.")

    @field_validator("backbone", "layer", mode="before")
    @classmethod
    def _each_as_in_encoding(cls, given: Any, field: Any) -> Any:
        for value in given if isinstance(given, tuple | list) else [given]:
            Encoding(**{field.field_name: value})
        return given

    def each(self, name: str) -> tuple[Any, ...]:
        """The values that were given for `backbone` or `layer`, each once."""
        value = self.given().get(name, ())
        return tuple(dict.fromkeys(value)) if isinstance(value, tuple) else (value,)
