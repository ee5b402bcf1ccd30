"""Runs as a user names them: by folder, probe, label in the report, wildcard or setting."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tmask_cache.cache.identity import Identity
from tmask_cache.errors import UserError, some
from tmask_cache.report.methods import Method
from tmask_cache.runs.differences import flat_settings
from tmask_cache.runs.identity import TUNED
from tmask_cache.runs.record import Run
from tmask_cache.system.files import user_path


def _text(value: Any) -> str:
    """Without commas, which part a pattern's terms."""
    return (str(value).lower() if value is None or isinstance(value, bool) else str(value)).replace(",", "+")


def described(run: Run) -> dict[str, str]:
    """What `name=value` is looked up in."""
    values = flat_settings({"kind": run.kind, **run.settings})
    if run.cache_identity:
        cache = Identity(**run.cache_identity)
        values |= {name: getattr(cache, name) for name in ("image_size", "fit", "storage")}
        values |= {"layer": cache.block or cache.blocks, "cache": values.pop("cache", None) or cache.name}
        values["fingerprint"] = str(run.cache_fingerprint)[:8]
    return {name: _text(value) for name, value in values.items()}


def _same(typed: str, value: str) -> bool:
    try:
        return float(typed) == float(value)
    except ValueError:
        typed, value = typed.casefold(), value.casefold()
        return sorted(typed.split("+")) == sorted(value.split("+")) or fnmatchcase(value, typed)


class Names:
    def __init__(self, runs: Sequence[Run], methods: Sequence[Method]) -> None:
        self._runs, self._settings = runs, {run.name: described(run) for run in runs}
        self._labels = {run.name: (method.name, method.title) for method in methods for run in method.candidates}

    def select(self, pattern: str) -> set[str]:
        """The names of the runs that fit the pattern as a whole, or else each of its terms between commas."""
        if (folder := user_path(pattern)).name in self._settings:
            return {folder.name}
        whole = {name for name, labels in self._labels.items() if pattern in labels}
        return whole or set.intersection(*(self._term(term.strip()) for term in pattern.split(",")))

    def _term(self, term: str) -> set[str]:
        found = ({run.name for run in self._runs if fits(run)} for fits in self._readings(term))
        return next(filter(None, found), set())

    def _readings(self, term: str) -> Iterator[Callable[[Run], bool]]:
        """The first that fits any run counts. So `STEP` is that row of the report, and `step` is the probe."""
        yield lambda run: term in self._labels.get(run.name, ())
        name, equals, value = (part.strip() for part in term.partition("="))
        if equals and (name := name.lstrip("-").replace("-", "_")).replace(".", "").isidentifier():
            known = dict.fromkeys(key for settings in self._settings.values() for key in settings)
            if name not in known:
                raise UserError(f"No run has a setting {name!r}. They have: {some(known, 50)}.")
            yield lambda run: _same(value, self._settings[run.name].get(name, "none"))
        yield lambda run: run.settings["probe"].casefold() == term.casefold()
        yield lambda run: _same(term, run.name)
        yield lambda run: any(_same(term, label) for label in self._labels.get(run.name, ()))
        yield lambda run: bool(term) and run.name.startswith(term)


def patterns_for(methods: Sequence[Method], among: Sequence[Method]) -> list[str]:
    """For each of `methods`, a short pattern that fits no other of `among`."""
    settings = {method: described(method.first) for method in (*among, *methods)}
    return [_pattern(settings[m], [settings[o] for o in among if o.first.name != m.first.name]) for m in methods]


def _pattern(ours: Mapping[str, str], others: list[dict[str, str]]) -> str:
    terms, varying = [], {*TUNED, "seed", "split", "adapted_pairs"}
    names = dict.fromkeys(["probe", "mask", "task", "train_view", *ours, *(name for one in others for name in one)])
    for name in sorted(names, key=lambda name: name in ("keep_epoch", "cache", "fingerprint")):
        value = ours.get(name, "none")
        alike = [other for other in others if other.get(name, "none") == value]
        if name == "probe" or (name not in varying and len(alike) < len(others)):
            terms.append(f"{name}={value}")
            others = alike
    return ",".join(terms)
