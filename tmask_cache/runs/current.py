"""Whether a run is current: made from the annotations and videos as they are now. Every command asks here."""

import shlex
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tmask_cache.cache.choice import NotExtracted, cache_path, cache_paths
from tmask_cache.cache.layout import Layout
from tmask_cache.data.clips import Data, Replaced
from tmask_cache.errors import CacheError, UserError, some
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.record import SCORE_FILES, Run
from tmask_cache.runs.scores import Tested
from tmask_cache.settings import DataSettings
from tmask_cache.workspace import Workspace

_TRAIN_AGAIN = "Run the command that made it again."


def scored_on(run: Run, tested: Tested) -> bool:
    """Whether scoring the run on these clips would add nothing."""
    same = run.test_data == tested.digest and run.manifest == tested.annotations
    return run.status == "diverged" or (same and not run.damage(SCORE_FILES))


class Present:
    """A workspace as it is now. It reads the manifest and each choice of clips once, for any number of runs."""

    def __init__(self, workspace: Workspace, manifest: Manifest | None = None) -> None:
        self.workspace, self.manifest = workspace, manifest or load_manifest(workspace)
        self._annotations: dict[tuple[str | None, int | None], dict[str, str]] = {}
        self._data: dict[DataSettings, Data] = {}

    def outdated(self, run: Run) -> str | None:
        """Why the run's saved scores do not describe today's clips, with the remedy. None for a current run."""
        key = run.identity.task, run.identity.split
        if key not in self._annotations:
            self._annotations[key] = view_digests(self.manifest.select(*key))  # type: ignore[arg-type]
        views = [view for view, digest in run.manifest.items() if self._annotations[key].get(view) != digest]
        changed = f"the annotations of {some(views)} have changed since" if views else None
        remedy = _TRAIN_AGAIN
        try:
            if data := self._witness(run):
                if data.training_digest != run.training_data:
                    changed = changed or "its training or validation clips have changed since"
                else:
                    remedy = f"Run `tmask-cache evaluate {shlex.quote(str(run.folder))}`."
                    changed = changed or self._other_test_clips(run, data)
        except Replaced as error:
            return str(error)
        except NotExtracted:
            changed = changed or "the cache no longer holds its clips"
            remedy = "Run `tmask-cache extract`, and then the command that made it."
        except CacheError:
            pass  # A damaged cache can tell nothing about the videos, and `verify` reports it.
        except UserError as error:
            changed = changed or f"its clips are now refused. {str(error).rstrip('.')}"
        return changed and f"{changed}. {remedy}"

    def require(self, run: Run) -> None:
        if cause := self.outdated(run):
            raise UserError(f"The run {run.name} is outdated: {cause}")

    def trained_on(self, run: Run, cache: str | None = None, exclude_missing: bool = False) -> Data:
        """The cache and clips that a run was trained on. Any others are refused."""
        layouts = [Layout.read(cache_path(self.workspace, cache))] if cache else self._layouts
        paths = [layout.path for layout in layouts if layout.identity.fingerprint == run.cache_fingerprint]
        if not paths:
            raise UserError(
                f"The run {run.name} was trained on the cache {run.identity.cache}, "
                f"and {cache or self.workspace.root} {'is another' if cache else 'does not hold it'}. "
                "Give that cache with --cache, or train a probe on this one."
            )
        data = Data(self.workspace, _data_settings(run, paths[0], exclude_missing), self.manifest)
        if data.training_digest != run.training_data:
            raise UserError(
                f"The training or validation clips in {self.workspace.root} are not those that {run.name} was trained "
                f"on: the manifest or a video has changed, so its test clips may not be unseen. {_TRAIN_AGAIN}"
            )
        return data

    @cached_property
    def _layouts(self) -> list[Layout]:
        layouts = []
        for path in cache_paths(self.workspace):
            try:
                layouts.append(Layout.read(path))
            except CacheError:
                continue  # It may be another run's. `verify` and `list` report it.
        return layouts

    def _witness(self, run: Run) -> Data | None:
        """The run's clips in its own cache. If that is gone, another that holds them all knows the videos too."""
        mine = [layout for layout in self._layouts if layout.identity.fingerprint == run.cache_fingerprint]
        left_out = [*run.left_out.values(), *Tested.like(run).left_out.values()]
        if mine or not run.cache_fingerprint or any(counts.missing for counts in left_out):
            return self._clips(run, mine[0].path) if mine else None
        for layout in self._layouts:
            try:
                data = self._clips(run, layout.path)
                parts = [data.train, data.val, *([data.scored("test", list(run.test.views))] if run.test else [])]
            except Replaced:
                raise
            except NotExtracted:
                continue
            if not any(part.total_left_out.missing or part.skipped_views for part in parts):
                return data
        return None

    def _clips(self, run: Run, cache: Path) -> Data:
        settings = _data_settings(run, cache, exclude_missing=True)
        if settings not in self._data:
            self._data[settings] = Data(self.workspace, settings, self.manifest, quiet=True)
        return self._data[settings]

    @staticmethod
    def _other_test_clips(run: Run, data: Data) -> str | None:
        """Views that were extracted later take nothing from the scores that the run has."""
        if run.test is None:
            return None
        test = data.scored("test", list(run.test.views))
        unchanged = (
            not test.skipped_views and replace(test, skipped_views=run.test.skipped_views).digest == run.test_data
        )
        return None if unchanged else "its test clips have changed since"


def _data_settings(run: Run, cache: Path, exclude_missing: bool) -> DataSettings:
    settings = DataSettings(**run.identity.given(DataSettings)).changed(cache=str(cache), backbone=None, layer=None)
    return settings.changed(exclude_missing=True) if exclude_missing else settings
