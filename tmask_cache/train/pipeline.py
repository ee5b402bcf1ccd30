"""A pipeline file: base settings, and grids of values to cross with them."""

import itertools
import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from tmask_cache.errors import UserError
from tmask_cache.files import PathLike, user_path
from tmask_cache.manifest.clips import Manifest
from tmask_cache.settings import ProbeSettings

MAX_RUNS = 10_000
_KEYS = ("base", "grid", "survey")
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
        if unknown := [key for key in content if key not in _KEYS]:
            raise UserError(f"{path} has {unknown[0]!r} at its top level. Settings go under [base] or [grid].")
        base, grids, survey = content.get("base", {}), content.get("grid", {}), content.get("survey", False)
        grids = grids if isinstance(grids, list) else [grids]
        if not all(isinstance(table, dict) for table in (base, *grids)) or not isinstance(survey, bool):
            raise UserError(f"In {path}, [base] and [grid] must be tables of settings, and survey true or false.")
        return cls(path, base, grids, survey)

    def expand(self, manifest: Manifest, overrides: Mapping[str, list[Any]]) -> list[ProbeSettings]:
        """Every combination of each grid. An override replaces that setting's values in all of them."""
        base = {name: [value] for name, value in self.base.items()}
        grids = [{name: v if isinstance(v, list) else [v] for name, v in grid.items()} for grid in self.grids]
        axes = [_layered(_layered(base, grid), overrides) for grid in grids]
        if empty := [name for grid in axes for name, values in grid.items() if not values]:
            raise UserError(f"In {self.path}, {empty[0]} is an empty list, so nothing would run. Give it a value.")
        if (count := sum(math.prod(map(len, grid.values())) for grid in axes)) > MAX_RUNS:
            raise UserError(f"{self.path} asks for {count:,} runs, and the limit is {MAX_RUNS:,}. Split it up.")
        combinations = (
            dict(zip(grid, values, strict=True)) for grid in axes for values in itertools.product(*grid.values())
        )
        try:
            return [ProbeSettings(**own) for values in combinations for own in _each_split(values, manifest)]
        except UserError as error:
            raise UserError(f"In {self.path}: {error}") from None


def _each_split(values: dict[str, Any], manifest: Manifest) -> Iterator[dict[str, Any]]:
    if values.get("split") != "all":
        yield values
        return
    for split in manifest.splits(manifest.resolve(values.get("task"), None)[0]):
        yield {**values, "split": split}
