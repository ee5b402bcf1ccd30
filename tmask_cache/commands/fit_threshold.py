"""`fit-threshold`: the fit, its record and its picture."""

from pathlib import Path

from tmask_cache.data.clips import CachedClips
from tmask_cache.report.render.histogram import distance_histogram
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.settings import ThresholdSettings
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike, replacing
from tmask_cache.system.pictures import like_first_release, picture_note, save_picture
from tmask_cache.system.records import result
from tmask_cache.train.thresholds import fit
from tmask_cache.workspace import Workspace

_PICTURE_WIDTH = 960


@result
class Fitted:
    mode: float
    delta: float
    tau: float
    masked_fraction: float
    clips: int
    record: Path
    histogram: Path

    def __fspath__(self) -> str:
        return str(self.record)


def fit_threshold(
    settings: ThresholdSettings | None = None, workspace: PathLike | None = None, *, overwrite: bool = False
) -> Fitted:
    """Fit tau on a few training clips. Probes on the same cache and clips use it from now on."""
    settings, workspace = settings or ThresholdSettings(), Workspace(workspace)
    threshold = fit(CachedClips(workspace, settings), settings)
    record = threshold.path(workspace)
    picture = destination(record.with_suffix(".png"), (".png",), [], _is_our_histogram, overwrite)
    draw_histogram(threshold, picture)
    threshold.write(record)
    return Fitted(
        threshold.mode, threshold.delta, threshold.tau, threshold.masked_fraction, threshold.clips, record, picture
    )


def draw_histogram(threshold: Threshold, picture: Path) -> None:
    with replacing(picture) as partial:
        save_picture(partial, distance_histogram(threshold), threshold.picture_note())


def _is_our_histogram(picture: Path) -> bool:
    return picture_note(picture) is not None or like_first_release(picture, _PICTURE_WIDTH)
