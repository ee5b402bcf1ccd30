"""Runs' settings as the cells of a table, and which of them tell some runs apart."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tmask_cache.runs.identity import NETWORK, PREFIX, RunIdentity

# Digests, and what repeats another setting.
_UNSAID = ("adapted_pairs", "weights_digest", "method")


def flat_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """One number, word or None for each: views are joined by commas, and an option becomes `mask_option.k`."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": json.dumps(v) if isinstance(v, list | dict) else v for key, v in value.items()}
        else:
            flat[name] = ",".join(map(str, value)) or None if isinstance(value, list | tuple) else value
    return flat


def differing(groups: Sequence[Sequence[Mapping[str, Any]]], without: Sequence[str] = ()) -> list[dict[str, str]]:
    """For each group of runs, the probe and the settings in which the groups differ, in words.

    What only calibrations or networks have counts where it differs among those, since the probe's name says the rest.
    A cache's long name is given only where nothing else tells two groups apart.
    """
    flat = [[flat_settings(settings) for settings in group] for group in groups]
    names = dict.fromkeys(["probe", *(name for group in flat for settings in group for name in settings)])
    columns = {name: [_words(group, name) for group in flat] for name in names if name not in (*_UNSAID, *without)}
    caches = columns.pop("cache", [""] * len(flat))
    columns = {name: cells for name, cells in columns.items() if name == "probe" or _differs(name, cells)}
    if len(set(zip(caches, *columns.values(), strict=True))) > len(set(zip(*columns.values(), strict=True))):
        columns["cache"] = caches
    return [{name.replace(PREFIX, "cal. "): cells[row] for name, cells in columns.items()} for row in range(len(flat))]


def captions(runs: Mapping[Path, RunIdentity]) -> dict[Path, str]:
    """Each run's name, with what tells it from the others and is not in that name."""
    rows = differing([[identity.recorded()] for identity in runs.values()], without=("probe", "mask"))
    details = (", ".join(f"{name} {cell}" for name, cell in row.items() if cell != "-") for row in rows)
    return {folder: folder.name + f" ({words})" * bool(words) for folder, words in zip(runs, details, strict=True)}


def _differs(name: str, cells: Sequence[str]) -> bool:
    of_one_kind = name.startswith(PREFIX) or name in NETWORK
    return len(set(cells) - ({"-"} if of_one_kind else set())) > 1


def _words(group: Sequence[Mapping[str, Any]], name: str) -> str:
    values = dict.fromkeys(settings.get(name) for settings in group)
    return " or ".join("-" if value is None else str(value) for value in values)
