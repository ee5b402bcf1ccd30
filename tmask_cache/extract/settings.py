"""The settings of `extract`."""

from pydantic import Field

from tmask_cache.cache.settings import Encoding
from tmask_cache.settings import Names, Parts, Sampling, Task


class ExtractSettings(Encoding, Sampling, Task):
    """What `extract` encodes. Encoding and sampling settings that are left out come from the existing cache."""

    cache: str | None = Field(default=None, description="Add to this cache, where there are several.")
    view: Names = Field(default=(), description="View to extract; repeatable. Default: all.")
    part: Parts = Field(default=(), description="train, val or test; repeatable. Default: all.")
    augment: int = Field(default=0, ge=0, le=100, description="Also cache this many variants of each training clip.")
    flip: bool = Field(default=False, description="Let the variants be mirrored.")
