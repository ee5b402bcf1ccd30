"""A pipeline file: base settings, grids of values to cross with them, and calibrations of each run."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.importers.driveact import CAMERAS
from tmask_cache.settings import ProbeSettings
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.progress import log
from tmask_cache.transdarc.settings import CalibrationSettings

MAX_RUNS = 10_000
_KEYS = ("base", "grid", "calibrate", "survey")
# Setting one of a pair replaces the other where it was set before.
_RIVALS = {"tau": "delta", "delta": "tau", "cache": "backbone", "backbone": "cache"}


def shipped_pipelines() -> dict[str, Path]:
    folder = Path(str(resources.files("tmask_cache.pipelines")))
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def _layered(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    return {**{name: value for name, value in under.items() if _RIVALS.get(name) not in over}, **over}


@dataclass(frozen=True)
class Pipeline:
    path: Path
    base: dict[str, Any]
    grids: list[dict[str, Any]]
    survey: bool
    """Whether to measure how well a few clips stand for all in fitting the threshold."""
    calibrate: list[dict[str, Any]] = field(default_factory=list)
    """Grids of TransDARC's settings. Each combination is applied to each trained run."""

    @classmethod
    def read(cls, pipeline: PathLike) -> "Pipeline":
        """A file, or the name of a shipped pipeline."""
        path, shipped = user_path(pipeline), shipped_pipelines()
        if not path.is_file():
            name = str(pipeline).removeprefix("pipelines/").removesuffix(".toml")
            if name not in shipped:
                raise UserError(
                    f"There is no pipeline {str(pipeline)!r}. Give a TOML file, or one of: {', '.join(shipped)}."
                )
            path = shipped[name]
        try:
            content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not TOML in UTF-8: {error}.") from None
        if not content:
            raise UserError(f'{path} has no settings. Put some under [base] or [grid], as in probe = "attn".')
        if unknown := [key for key in content if key not in _KEYS]:
            raise UserError(
                f"{path} has {unknown[0]!r} at its top level. Settings go under [base], [grid] or [calibrate]."
            )
        base, survey = content.get("base", {}), content.get("survey", False)
        grids, calibrate = _listed(content.get("grid", {})), _listed(content.get("calibrate", []))
        if not all(isinstance(table, dict) for table in (base, *grids, *calibrate)) or not isinstance(survey, bool):
            raise UserError(
                f"In {path}, [base], [grid] and [calibrate] must be tables of settings, and survey true or false."
            )
        return cls(path, base, grids, survey, calibrate)

    def expand(self, manifest: Manifest, overrides: Mapping[str, list[Any]]) -> list[ProbeSettings]:
        """Every combination of each grid. An override replaces that setting's values in all of them."""
        base = {name: [value] for name, value in self.base.items()}
        axes = [_layered(_layered(base, _axes(grid)), overrides) for grid in self.grids]
        combinations = self._combinations(axes, runs_each=1 + len(self.calibrations()))
        try:
            expanded = [ProbeSettings(**own) for values in combinations for own in _each_split(values, manifest)]
        except UserError as error:
            raise UserError(f"In {self.path}: {error}") from None
        return _on_imported_sensors(expanded, manifest)

    def calibrations(self) -> list[CalibrationSettings]:
        combinations = self._combinations([_axes(grid) for grid in self.calibrate])
        try:
            return [CalibrationSettings(**values) for values in combinations]
        except UserError as error:
            raise UserError(f"In {self.path}, under [calibrate]: {error}") from None

    def _combinations(self, grids: list[dict[str, list[Any]]], runs_each: int = 1) -> list[dict[str, Any]]:
        if empty := [name for grid in grids for name, values in grid.items() if not values]:
            raise UserError(f"In {self.path}, {empty[0]} is an empty list, so nothing would run. Give it a value.")
        if (count := runs_each * sum(math.prod(map(len, grid.values())) for grid in grids)) > MAX_RUNS:
            raise UserError(f"{self.path} asks for {count:,} runs, and the limit is {MAX_RUNS:,}. Split it up.")
        return [dict(zip(grid, values, strict=True)) for grid in grids for values in itertools.product(*grid.values())]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _axes(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: _listed(values) for name, values in grid.items()}


def _on_imported_sensors(runs: list[ProbeSettings], manifest: Manifest) -> list[ProbeSettings]:
    """Each of Drive&Act's sensors is a download of its own. A name that is no sensor's stays, and is refused later."""
    absent = [camera.view for camera in CAMERAS if manifest.kind == "driveact" and camera.view not in manifest.views]
    if skipped := [view for view in absent if any(view in run.test_view for run in runs)]:
        log.info(f"Skipping {', '.join(skipped)}: not imported.")
    kept = [tuple(view for view in run.test_view if view not in absent) for run in runs]
    return [run.changed(test_view=views) if views else run for run, views in zip(runs, kept, strict=True)]


def _each_split(values: dict[str, Any], manifest: Manifest) -> Iterator[dict[str, Any]]:
    if values.get("split") != "all":
        yield values
        return
    for split in manifest.splits(manifest.resolve(values.get("task"), None)[0]):
        yield {**values, "split": split}
