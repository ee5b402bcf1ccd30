"""`fit-threshold`: the fit, its record and its picture."""

from pathlib import Path

from tmask_cache.data.clips import Data
from tmask_cache.report.render.histogram import distance_histogram
from tmask_cache.settings import ThresholdSettings
from tmask_cache.system.files import PathLike, replacing
from tmask_cache.system.records import result
from tmask_cache.train.thresholds import fit
from tmask_cache.workspace import Workspace


@result
class Fitted:
    mode: float
    delta: float
    tau: float
    masked_fraction: float
    clips: int
    record: Path
    histogram: Path


def fit_threshold(settings: ThresholdSettings | None = None, workspace: PathLike | None = None) -> Fitted:
    """Fit tau on a few training clips. Probes on the same cache and clips use it from now on."""
    settings, workspace = settings or ThresholdSettings(), Workspace(workspace)
    threshold = fit(Data(workspace, settings), settings)
    record = threshold.path(workspace)
    with replacing(record.with_suffix(".png")) as partial:
        distance_histogram(threshold).savefig(partial, format="png", dpi=150)
    threshold.write(record)
    return Fitted(
        threshold.mode,
        threshold.delta,
        threshold.tau,
        threshold.masked_fraction,
        threshold.clips,
        record,
        record.with_suffix(".png"),
    )
