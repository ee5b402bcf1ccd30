"""The settings of `zero-shot`, apart from its code so that `--help` imports no model."""

from pathlib import Path

from pydantic import Field

from tmask_cache.settings import DataSettings, Names

TEMPLATE = "a photo of a person {}."


class ZeroShotSettings(DataSettings):
    prompts: Path | None = Field(
        default=None,
        examples=["FILE"],
        description=f"A table of label and prompt, or lines with {{}} for the class name. Default: {TEMPLATE!r}",
    )
    train_view: Names = Field(
        default=(), description="View that counts as trained, as for the probes beside it. Default: theirs, else all."
    )
    test_view: Names = Field(default=(), description="View to score on; repeatable. Default: all.")
