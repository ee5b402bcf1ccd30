"""What every export returns."""

from pathlib import Path

from tmask_cache.system.records import result


@result
class Exported:
    file: Path
    rows: int
    """Frames, clips, videos or a model's classes."""
    bytes: int
