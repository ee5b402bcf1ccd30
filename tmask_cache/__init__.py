"""Cache a frozen image model's video tokens once, then train T-Mask probes across camera views.

The imports below are the public API. Type checkers and editors follow them. At run time they are only read, and each
name is imported on first use, so the command line starts quickly and stage two never loads a decoder.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tmask_cache.bench.run import run_bench as run_bench
    from tmask_cache.cache.reader import TokenCache as TokenCache
    from tmask_cache.cache.reader import open_cache as open_cache
    from tmask_cache.cleaning import list_stored as list_stored
    from tmask_cache.cleaning import remove_stored as remove_stored
    from tmask_cache.cluster import Cluster as Cluster
    from tmask_cache.dataset import ClipDataset as ClipDataset
    from tmask_cache.demo.run import run_demo as run_demo
    from tmask_cache.errors import CacheError as CacheError
    from tmask_cache.errors import UserError as UserError
    from tmask_cache.exporting import export_embeddings as export_embeddings
    from tmask_cache.exporting import export_predictions as export_predictions
    from tmask_cache.exporting import export_tokens as export_tokens
    from tmask_cache.external import score_predictions as score_predictions
    from tmask_cache.extract.job import extract_tokens as extract_tokens
    from tmask_cache.fitting import fit_threshold as fit_threshold
    from tmask_cache.integrity import verify_workspace as verify_workspace
    from tmask_cache.manifest.importing import import_auto as import_auto
    from tmask_cache.manifest.importing import import_csv as import_csv
    from tmask_cache.manifest.importing import import_driveact as import_driveact
    from tmask_cache.manifest.importing import import_folder as import_folder
    from tmask_cache.overview import workspace_info as workspace_info
    from tmask_cache.predict.job import predict_video as predict_video
    from tmask_cache.predict.settings import PredictSettings as PredictSettings
    from tmask_cache.probes.base import Shape as Shape
    from tmask_cache.runs.record import Run as Run
    from tmask_cache.runs.record import load_run as load_run
    from tmask_cache.settings import CacheChoice as CacheChoice
    from tmask_cache.settings import Compute as Compute
    from tmask_cache.settings import DataSettings as DataSettings
    from tmask_cache.settings import ExtractSettings as ExtractSettings
    from tmask_cache.settings import ProbeSettings as ProbeSettings
    from tmask_cache.settings import Task as Task
    from tmask_cache.settings import ThresholdSettings as ThresholdSettings
    from tmask_cache.study import build_report as build_report
    from tmask_cache.study import run_paper as run_paper
    from tmask_cache.tmask.distance import token_distances as token_distances
    from tmask_cache.tmask.masks import masked_share as masked_share
    from tmask_cache.tmask.masks import random_mask as random_mask
    from tmask_cache.tmask.masks import temporal_mask as temporal_mask
    from tmask_cache.tmask.threshold import distance_mode as distance_mode
    from tmask_cache.train.calibration import calibrate_run as calibrate_run
    from tmask_cache.train.centring import centred_results as centred_results
    from tmask_cache.train.single import evaluate_run as evaluate_run
    from tmask_cache.train.single import train_probe as train_probe
    from tmask_cache.train.sweep import run_sweep as run_sweep
    from tmask_cache.transdarc.settings import CalibrationSettings as CalibrationSettings
else:
    import ast
    import importlib

    _HOMES = {
        alias.name: node.module
        for node in ast.walk(ast.parse(__spec__.loader.get_source(__name__)))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if alias.asname
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__():
        return __all__
