"""A pipeline file: base settings, grids of values to cross with them, and calibrations of each run."""

import itertools
import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

from tmask_cache.errors import UserError
from tmask_cache.finetune.settings import FinetuneSettings, NetworkSettings
from tmask_cache.manifest.clips import Manifest
from tmask_cache.settings import ProbeSettings, parse_options
from tmask_cache.sweep.shorthands import TURNS, Turns, spelt_out
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.progress import log
from tmask_cache.transdarc.settings import CalibrationSettings
from tmask_cache.workspace import Workspace

MAX_RUNS = 10_000
_KEYS = ("base", "grid", "calibrate", "survey")
_OPTIONS = ("probe_option", "mask_option")
# A setting is dropped where one of its rivals is set after it.
_RIVALS = {
    "tau": {"delta"},
    "delta": {"tau"},
    "cache": {"backbone", "layer"},
    "backbone": {"cache"},
    "layer": {"cache"},
}
_FOREIGN = {"probe": set(NetworkSettings.model_fields), "method": set(FinetuneSettings.refused)}
"""By the setting that names a model: the settings that only the other kind of model has."""

PipelineLike = PathLike | Mapping[str, Any]


def shipped_pipelines() -> dict[str, Path]:
    folder = Path(str(resources.files("tmask_cache.pipelines")))
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def _layered(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    # A network's backbone does not choose its cache.
    rivals = {} if "method" in {*under, *over} else _RIVALS
    return {**{name: value for name, value in under.items() if not rivals.get(name, set()) & over.keys()}, **over}


def _by_model(grids: list[list[dict[str, Any]]]) -> list[list[dict[str, Any]]]:
    """Each grid's layers of settings, for its probes and for its networks. The last layer to name any decides.

    Where both occur, each is given only what applies to it. Otherwise such a setting stays, and is refused.
    """

    def named(layer: dict[str, Any]) -> list[str]:
        return [name for name in _FOREIGN if name in layer]

    def models(layers: list[dict[str, Any]]) -> list[str]:
        return next(filter(None, map(named, reversed(layers))), ["probe"])

    present = {name for layers in grids for name in (*models(layers), *models(layers[:-1]))}
    parted = []
    for layers in grids:
        for model in models(layers):
            dropped = _FOREIGN[model] if len(present) > 1 else _FOREIGN.keys() - {model}
            kept = [{k: v for k, v in layer.items() if k.partition(".")[0] not in dropped} for layer in layers]
            # The first layer says which model it is, so that every later one is laid over it in that model's way.
            first = next(({model: layer[model]} for layer in layers if model in layer), {})
            parted.append([first | kept[0], *kept[1:]])
    return parted


def _overridden(axes: Mapping[str, list[Any]], replaced: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Where views take turns, those that are given are the ones to take turns."""
    layered = _layered(axes, replaced)
    if "train_view" in replaced and (turns := [value for value in axes.get("train_view", ()) if value in TURNS]):
        layered["train_view"] = [Turns(word, *replaced["train_view"]) for word in turns]
    return layered


@dataclass(frozen=True)
class Pipeline:
    source: str
    base: dict[str, Any]
    grids: list[dict[str, Any]]
    survey: bool
    """Whether to measure how well a few clips stand for all in fitting the threshold."""
    calibrate: list[dict[str, Any]] = field(default_factory=list)
    """Grids of TransDARC's settings. Each combination is applied to each trained run."""

    @classmethod
    def read(cls, pipeline: PipelineLike) -> "Pipeline":
        """A file, the name of a shipped pipeline, or what a file would hold."""
        if isinstance(pipeline, Mapping):
            return cls._checked("the pipeline", pipeline)
        path, shipped = user_path(pipeline), shipped_pipelines()
        if not path.is_file():
            name = str(pipeline).removeprefix("pipelines/").removesuffix(".toml")
            if name not in shipped:
                raise UserError(
                    f"There is no pipeline {str(pipeline)!r}. Give a TOML file, or one of: {', '.join(shipped)}."
                )
            path = shipped[name]
        try:
            return cls._checked(str(path), tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise UserError(f"{path} is not TOML in UTF-8: {error}.") from None

    @classmethod
    def _checked(cls, path: str, content: Mapping[str, Any]) -> "Pipeline":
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

    def expand(
        self,
        manifest: Manifest,
        overrides: ProbeSettings | None = None,
        seeds: Sequence[int] = (),
        workspace: Workspace | None = None,
    ) -> list[ProbeSettings]:
        """Every combination of each grid. What `overrides` gives replaces that setting's values in all of them."""
        replaced = _fixed(overrides.given() if overrides else {}) | ({"seed": list(seeds)} if seeds else {})
        layers = _by_model([[_fixed(self.base), _axes(grid), replaced] for grid in self.grids])
        axes = [_overridden(_layered(base, grid), given) for base, grid, given in layers]
        combinations = self._combinations(axes, runs_each := 1 + len(self.calibrations()))
        try:
            every = [spelt for values in combinations for spelt in spelt_out(_nested(values), manifest, workspace)]
            self._refuse_too_many(len(every) * runs_each)
            typed = [(FinetuneSettings if "method" in values else ProbeSettings)(**values) for values in every]
            runs = _on_imported_views(typed, manifest)
            return list({run.model_dump_json(): run for run in runs}.values())
        except UserError as error:
            raise UserError(f"In {self.source}: {error}") from None

    def calibrations(self) -> list[CalibrationSettings]:
        combinations = self._combinations([_axes(grid) for grid in self.calibrate])
        try:
            return [CalibrationSettings(**values) for values in combinations]
        except UserError as error:
            raise UserError(f"In {self.source}, under [calibrate]: {error}") from None

    def _combinations(self, grids: list[dict[str, list[Any]]], runs_each: int = 1) -> list[dict[str, Any]]:
        if empty := [name for grid in grids for name, values in grid.items() if not values]:
            raise UserError(f"In {self.source}, {empty[0]} is an empty list, so nothing would run. Give it a value.")
        self._refuse_too_many(runs_each * sum(math.prod(map(len, grid.values())) for grid in grids))
        return [dict(zip(grid, values, strict=True)) for grid in grids for values in itertools.product(*grid.values())]

    def _refuse_too_many(self, count: int) -> None:
        if count > MAX_RUNS:
            raise UserError(f"{self.source} asks for {count:,} runs, and the limit is {MAX_RUNS:,}. Split it up.")


def read_pipelines(pipelines: PipelineLike | Sequence[PipelineLike]) -> list[Pipeline]:
    several = [pipelines] if isinstance(pipelines, str | os.PathLike | Mapping) else pipelines
    return [Pipeline.read(pipeline) for pipeline in several]


def expand_pipelines(
    pipelines: Sequence[PipelineLike], manifest: Manifest, overrides: ProbeSettings | None, seeds: Sequence[int]
) -> list[ProbeSettings]:
    """The distinct runs, before there is a cache."""
    runs = (run for pipeline in read_pipelines(pipelines) for run in pipeline.expand(manifest, overrides, seeds))
    return list({run.model_dump_json(): run for run in runs}.values())


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _flat(table: Mapping[str, Any]) -> dict[str, Any]:
    """A table of options as settings such as `mask_option.k`, so that each can be swept or replaced by itself."""
    tables = {name: options for name in _OPTIONS if isinstance(options := table.get(name), Mapping)}
    flat = {f"{name}.{key}": value for name, options in tables.items() for key, value in options.items()}
    return {name: value for name, value in table.items() if name not in tables} | flat


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    nested = {name: parse_options(value) if name in _OPTIONS else value for name, value in values.items()}
    for name in values:
        table, dot, key = name.partition(".")
        if dot and isinstance(nested.get(table, {}), dict):
            nested[table] = {**nested.get(table, {}), key: nested.pop(name)}
    return nested


def _fixed(table: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [value] for name, value in _flat(table).items()}


def _axes(grid: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: _listed(values) for name, values in _flat(grid).items()}


def _on_imported_views(runs: list[ProbeSettings], manifest: Manifest) -> list[ProbeSettings]:
    """A dataset's views may be downloads of their own. A name that is none of them stays, and is refused later."""
    if skipped := [view for view in manifest.absent_views if any(view in run.test_view for run in runs)]:
        log.info(f"Skipping {', '.join(skipped)}: not imported.")
    kept = [tuple(view for view in run.test_view if view not in skipped) for run in runs]
    return [run.changed(test_view=views) if views else run for run, views in zip(runs, kept, strict=True)]
