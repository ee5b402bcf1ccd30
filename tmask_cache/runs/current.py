"""Whether a run is current: made from the annotations and videos as they are now. Every command asks here."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from tmask_cache.cache.choice import NotExtracted, cache_path, cache_paths
from tmask_cache.cache.layout import Layout
from tmask_cache.data.clips import CachedClips, Replaced
from tmask_cache.errors import CacheError, UserError, some
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.adaptation import tested_pair
from tmask_cache.runs.options import extract_commands, probe_options
from tmask_cache.runs.record import SCORE_FILES, Run
from tmask_cache.runs.scores import Tested
from tmask_cache.settings import DataSettings
from tmask_cache.system.command_line import command_line
from tmask_cache.workspace import Workspace

_Remedy = Literal["extract", "evaluate", "make"] | Replaced


def scored_on(run: Run, tested: Tested) -> bool:
    """Whether scoring the run on these clips would add nothing."""
    same = run.test_data == tested.digest and run.manifest == tested.annotations
    return run.status == "diverged" or (same and not run.damage(SCORE_FILES))


class Present:
    """A workspace as it is now. It reads the manifest and each choice of clips once, for any number of runs."""

    def __init__(self, workspace: Workspace, manifest: Manifest | None = None) -> None:
        self.workspace, self.manifest = workspace, manifest or load_manifest(workspace)
        self._annotations: dict[tuple[str | None, int | None], dict[str, str]] = {}
        self._data: dict[DataSettings, CachedClips] = {}
        self._changes: dict[str, tuple[str | None, _Remedy]] = {}

    def outdated(self, run: Run) -> str | None:
        """Why the run's saved scores do not describe today's clips, with the remedy. None for a current run."""
        key = run.identity.task, run.identity.split
        if key not in self._annotations:
            self._annotations[key] = view_digests(self.manifest.select(*key))  # type: ignore[arg-type]
        views = [view for view, digest in run.manifest.items() if self._annotations[key].get(view) != digest]
        # The runs of a sweep share their clips, and finding those is the slow part.
        clips = repr([run.cache_fingerprint, run.identity.given(DataSettings), run.training_data, Tested.like(run)])
        if clips not in self._changes:
            self._changes[clips] = self._change(run)
        cause, remedy = self._changes[clips]
        if isinstance(remedy, Replaced):
            return remedy.with_command(self._extract_commands(run))
        cause = f"the annotations of {some(views)} have changed since" if views else cause
        if cause is None:
            return None
        if remedy == "evaluate":
            return f"{cause}. Run `{command_line('evaluate', run.folder)}`."
        if remedy == "extract":
            return f"{cause}. Run {self._extract_commands(run)}, and then the command that made it."
        return f"{cause}. {self._make_again(run)}"

    def _change(self, run: Run) -> tuple[str | None, _Remedy]:
        """What the caches show to have changed, and what would mend the run."""
        try:
            if data := self._witness(run):
                if data.training_digest != run.training_data:
                    return "its training or validation clips have changed since", "make"
                if data.cache.identity.fingerprint != run.cache_fingerprint:
                    return self._other_test_clips(run, data), "make"
                return self._other_test_clips(run, data), "evaluate"
        except Replaced as error:
            return None, error
        except NotExtracted:
            return "the cache no longer holds its clips", "extract"
        except CacheError:
            pass  # A damaged cache can tell nothing about the videos, and `verify` reports it.
        except UserError as error:
            return f"its clips are now refused. {str(error).rstrip('.')}", "make"
        return None, "make"

    def _cache_of(self, run: Run) -> Path | None:
        return next((one.path for one in self._layouts if one.identity.fingerprint == run.cache_fingerprint), None)

    def _extract_commands(self, run: Run) -> str:
        return extract_commands(self.workspace, self.manifest, self._cache_of(run) or self._layouts[0].path, run)

    def _make_again(self, run: Run) -> str:
        if run.kind != "probe" or (cache := self._cache_of(run)) is None:
            return "Run the command that made it again."
        options = probe_options(self.workspace, self.manifest, cache, run)
        return f"Train it again: `{command_line('train-probe', **options)}`."

    def require(self, run: Run) -> None:
        if cause := self.outdated(run):
            raise UserError(f"The run {run.name} is outdated: {cause}")

    def trained_on(self, run: Run, cache: str | None = None, exclude_missing: bool = False) -> CachedClips:
        """The cache and clips that a run was trained on. Any others are refused."""
        layouts = [Layout.read(cache_path(self.workspace, cache))] if cache else self._layouts
        paths = [layout.path for layout in layouts if layout.identity.fingerprint == run.cache_fingerprint]
        if not paths:
            raise UserError(
                f"The run {run.name} was trained on the cache {run.identity.cache}, "
                f"and {cache or self.workspace.root} {'is another' if cache else 'does not hold it'}. "
                "Give that cache with --cache, or train a probe on this one."
            )
        data = CachedClips(self.workspace, _data_settings(run, paths[0], exclude_missing), self.manifest)
        if data.training_digest != run.training_data:
            raise UserError(
                f"The training or validation clips in {self.workspace.root} are not those that {run.name} was trained "
                f"on: the manifest or a video has changed, so its test clips may not be unseen. {self._make_again(run)}"
            )
        if leak := tested_pair(run, self.manifest, data.cache.videos):
            raise UserError(f"The run {run.name} cannot be tested: {leak}. Run `adapt` again without those rows.")
        return data.few(run.identity.shots, run.identity.seed)

    @cached_property
    def _layouts(self) -> list[Layout]:
        layouts = []
        for path in cache_paths(self.workspace):
            try:
                layouts.append(Layout.read(path))
            except CacheError:
                continue  # It may be another run's. `verify` and `list` report it.
        return layouts

    def _witness(self, run: Run) -> CachedClips | None:
        """The run's clips in its own cache. If that is gone, another that holds them all knows the videos too."""
        mine = self._cache_of(run)
        left_out = [*run.left_out.values(), *Tested.like(run).left_out.values()]
        if mine or not run.cache_fingerprint or any(counts.missing for counts in left_out):
            return self._clips(run, mine) if mine else None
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

    def _clips(self, run: Run, cache: Path) -> CachedClips:
        settings = _data_settings(run, cache, exclude_missing=True)
        if settings not in self._data:
            earlier = self._data.values()
            self._data[settings] = CachedClips(self.workspace, settings, self.manifest, quiet=True, others=earlier)
        return self._data[settings]

    @staticmethod
    def _other_test_clips(run: Run, data: CachedClips) -> str | None:
        """Views that were extracted later take nothing from the scores that the run has."""
        if run.test is None:
            return None
        test = data.scored("test", list(run.test.views))
        as_scored = replace(test, skipped_views=run.test.skipped_views) if run.test.skipped_views else test
        unchanged = not test.skipped_views and as_scored.digest == run.test_data
        return None if unchanged else "its test clips have changed since"


def _data_settings(run: Run, cache: Path, exclude_missing: bool) -> DataSettings:
    settings = DataSettings(**run.identity.given(DataSettings)).changed(cache=str(cache), backbone=None, layer=None)
    return settings.changed(exclude_missing=True) if exclude_missing else settings
