"""Cache a frozen image model's video tokens once, then train T-Mask probes across camera views.

Each name is imported on first use, so the command line starts quickly and stage two never loads a decoder.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tmask_cache.cache.reader import TokenCache as TokenCache
    from tmask_cache.cache.reader import open_cache as open_cache

_MODULES = {
    "bench.run": ["run_bench"],
    "cleaning": ["list_stored", "remove_stored"],
    "cluster": ["Cluster"],
    "dataset": ["ClipDataset"],
    "exporting": ["export_embeddings", "export_predictions", "export_tokens"],
    "external": ["score_predictions"],
    "predict.job": ["predict_video"],
    "study": ["build_report", "run_paper"],
    "train.calibration": ["calibrate_run"],
    "transdarc.settings": ["CalibrationSettings"],
    "cache.reader": ["TokenCache", "open_cache"],
    "demo.run": ["run_demo"],
    "errors": ["CacheError", "UserError"],
    "extract.job": ["extract_tokens"],
    "fitting": ["fit_threshold"],
    "integrity": ["verify_workspace"],
    "manifest.importing": ["import_auto", "import_csv", "import_driveact", "import_folder"],
    "overview": ["workspace_info"],
    "probes.base": ["Shape"],
    "runs.record": ["Run", "load_run"],
    "settings": ["Compute", "DataSettings", "ExtractSettings", "ProbeSettings", "ThresholdSettings"],
    "tmask.distance": ["token_distances"],
    "tmask.masks": ["masked_share", "random_mask", "temporal_mask"],
    "tmask.threshold": ["distance_mode"],
    "train.single": ["evaluate_run", "train_probe"],
    "train.sweep": ["run_sweep"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
