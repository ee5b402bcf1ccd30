"""A run's results on whole videos, as `evaluate --untrimmed` keeps them for the report."""

import contextlib

from tmask_cache.errors import UserError
from tmask_cache.runs.record import WEIGHTS, Run
from tmask_cache.runs.segment_metrics import Compared, SegmentScores
from tmask_cache.system.files import digest
from tmask_cache.system.records import Record

UNTRIMMED = "untrimmed.json"


class Untrimmed(Record):
    views: dict[str, SegmentScores]
    videos: list[Compared]
    background: str | None
    state: str
    """`run_state` when it was scored."""


def run_state(run: Run) -> str:
    return digest([run.checksums.get(WEIGHTS), run.training_data, run.test_data, run.manifest])


def read_untrimmed(run: Run) -> Untrimmed | None:
    """None unless it is there, whole, and of the weights and clips that the run has now."""
    with contextlib.suppress(FileNotFoundError, UserError):
        if (found := Untrimmed.read(run.folder / UNTRIMMED)).state == run_state(run):
            return found
    return None
