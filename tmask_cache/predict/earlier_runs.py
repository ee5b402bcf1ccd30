"""Runs of earlier releases did not record all that the search goes by. Their cache still has it."""

from dataclasses import replace

from tmask_cache.data.clips import CachedClips
from tmask_cache.errors import UserError
from tmask_cache.predict.model import Predictor
from tmask_cache.runs.current import Present
from tmask_cache.runs.record import Run
from tmask_cache.system.progress import log
from tmask_cache.train.cache_plan import clip_lengths
from tmask_cache.train.typical_motion import searches_by_motion, typical_motion
from tmask_cache.workspace import Workspace


def completed(predictor: Predictor, run: Run, source: Workspace | CachedClips) -> Predictor:
    """With what `run` would record if it were trained today. `source` is its clips, or the workspace that has them."""
    card = predictor.card
    lacks_motion = not card.typical_motion and searches_by_motion(run.identity, card.backbone)
    if card.clip_range and not lacks_motion:
        return predictor
    try:
        data = Present(source).trained_on(run) if isinstance(source, Workspace) else source
        motion = {"typical_motion": typical_motion(data, card.token_rms or 1)} if lacks_motion else {}
    except UserError as error:
        log.debug(str(error))
        log.info(
            f"The search is less accurate with {run.name}: the run is of an earlier release, and no cache has its "
            "training clips as they were. To mend that, extract them again in its workspace, or train a new run."
        )
        return predictor
    return replace(predictor, card=card.model_copy(update=clip_lengths(data) | motion))
