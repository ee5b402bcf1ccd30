"""Training curves as TensorBoard events, in each run's own folder."""

import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tmask_cache.errors import UserError
from tmask_cache.system.progress import log
from tmask_cache.train.learner import Learner
from tmask_cache.train.plan import Plan

EVENTS = "tensorboard"


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs the tensorboard package. Run `pip install tensorboard`, or leave it out.")


class _Board:
    """It starts afresh, since a run that resumes repeats the epochs after its checkpoint."""

    def __init__(self, folder: Path, curve: Sequence[Mapping[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder / EVENTS, ignore_errors=True)
        self._writer = SummaryWriter(str(folder / EVENTS))
        self.add(*curve)

    def add(self, *entries: Mapping[str, Any]) -> None:
        for entry in entries:
            for name in entry.keys() - {"epoch"}:
                self._writer.add_scalar(name, entry[name], entry["epoch"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def open_boards(plans: Sequence[Plan]) -> None:
    """Say where to look, and write the curves of the runs that are trained already."""
    require_tensorboard()
    log.info(f"To watch the curves, run `tensorboard --logdir {shlex.quote(str(plans[0].folder.parent))}`.")
    for run in filter(None, (plan.trained() for plan in plans)):
        _Board(run.folder, run.curve()).close()


@contextmanager
def live_boards(folders: Mapping[Learner, Path]) -> Iterator[Callable[[Learner], None]]:
    """Yield what to call after a learner's epoch."""
    with ExitStack() as stack:
        boards = {one: stack.enter_context(closing(_Board(folder, one.curve))) for one, folder in folders.items()}
        yield lambda learner: boards[learner].add(learner.curve[-1]) if boards else None
