"""Runs gathered into methods: those that differ only in seed, split and values chosen on validation clips."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar

from tmask_cache.report.components import usual_values
from tmask_cache.report.records import own_settings
from tmask_cache.runs.choice import choose_on_validation
from tmask_cache.runs.identity import TUNED
from tmask_cache.runs.record import Run
from tmask_cache.system.files import digest

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

PROBES = {
    "linear": "Linear",
    "attn": "Attention",
    "self-attn": "Self-attention",
    "step": "STEP",
    "tempo": "Tempo",
}
_MASKS = {"none": "", "random": " + random mask", "tmask": " + T-Mask"}
_KINDS = ("probe", "calibrated", "external")
_SETUP = ("sampling", "frames", "fps", "epochs", "batch_size", "balance", "augment", "flip", "min_frames")


@dataclass(frozen=True, eq=False)
class Method:
    setup: str
    """Names the cache, sampling, schedule and splits. Only methods of one setup are like for like."""
    name: str
    runs: list[Run]
    """With the values chosen on validation clips; by split, then seed."""
    candidates: list[Run]
    """With every value that was tried, and that diverged on no seed of its split."""

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def mask(self) -> str:
        return self.first.settings["mask"]

    @property
    def family(self) -> str:
        """Equal for methods that differ in their mask alone."""
        return digest(own_settings(self.first, *TUNED, "seed", "split", "mask"))

    @property
    def title(self) -> str:
        return f"{self.name}; {self.setup}"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def values_of(runs: Iterable[Run], name: str) -> list[Any]:
    return sorted({run.settings[name] for run in runs})


def listed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(listed, value)) or "all"
    return f"{value:g}" if isinstance(value, float) else str(value)


def in_order(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (run.settings["split"], run.settings["seed"]))


def gather(runs: Sequence[Run]) -> list[Method]:
    """The methods among the current runs of one task and training view, in the order of the tables."""
    families = grouped(runs, lambda run: digest(own_settings(run, *TUNED, "seed", "split"))).values()
    found = [(chosen, own) for own in families if (chosen := in_order(choose_on_validation(own)))]
    facts = [_setup_facts(chosen) for chosen, _ in found]
    setups = [_setup_name(chosen[0], own, facts) for (chosen, _), own in zip(found, facts, strict=True)]
    methods = []
    for (chosen, own), setup in zip(found, setups, strict=True):
        peers = [other[0] for (other, _), name in zip(found, setups, strict=True) if name == setup]
        methods.append(Method(setup, _method_name(chosen[0], peers), chosen, _stable(own)))

    def place(method: Method) -> tuple[object, ...]:
        run = method.first
        probe = list(PROBES).index(_probe(run)) if _probe(run) in PROBES else len(PROBES)
        rest = _probe(run), run.settings.get("train_queries") or 0, method.name.replace(_MASKS[method.mask], "")
        return _KINDS.index(run.kind), "dinov2" not in method.setup, method.setup, probe, *rest, method.mask

    return sorted(methods, key=place)


def _stable(runs: list[Run]) -> list[Run]:
    tried = grouped(runs, lambda run: digest([run.settings.get(name) for name in ("split", *TUNED)])).values()
    return [run for seeds in tried if all(run.status == "done" for run in seeds) for run in seeds]


def _probe(run: Run) -> str:
    return run.settings.get("base_probe", run.settings["probe"])


def backbone_of(run: Run) -> str:
    name = run.cache_identity["backbone"] if run.cache_identity else ""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _setup_facts(runs: list[Run]) -> dict[str, Any]:
    run = runs[0]
    facts = {
        "splits": values_of(runs, "split"),
        **{name: run.settings[name] for name in _SETUP if name in run.settings},
    }
    return {**facts, "backbone": backbone_of(run), "cache": run.cache_fingerprint}


def _setup_name(run: Run, facts: dict[str, Any], all_facts: list[dict[str, Any]]) -> str:
    """The backbone, and whatever else tells this setup from another."""
    alike = [other for other in all_facts if other["cache"]]
    words = [facts["backbone"] or "Other models"] + ["calibrated"] * (run.kind == "calibrated")
    if any(other["backbone"] == facts["backbone"] and other["cache"] != facts["cache"] for other in alike):
        words.append(f"{(run.cache_identity or {}).get('image_size')} px, cache {facts['cache'][:8]}")
    for name in (*_SETUP, "splits"):
        rivals = all_facts if name == "splits" else alike
        if name in facts and any(other.get(name) != facts[name] for other in rivals):
            if name == "fps" and facts["sampling"] == "spread":
                continue
            words.append(f"{name.replace('_', ' ')} {listed(facts[name])}")
    return ", ".join(words)


def _method_name(run: Run, peers: list[Run]) -> str:
    """The probe and mask, and whatever else tells it from the same probe in its setup."""
    probe, queries = _probe(run), run.settings.get("train_queries")
    own = own_settings(run, *TUNED, *_SETUP, "seed", "split", "mask", "train_queries")
    rivals = [own_settings(peer) for peer in peers if _probe(peer) == probe]
    usual = usual_values([peer for peer in peers if _probe(peer) == probe])
    details = [f"{queries} queries"] if queries else []
    details += [
        f"{name.removeprefix('calibration_').replace('_', ' ')} {listed(value)}"
        for name, value in own.items()
        if any(rival.get(name) != value for rival in rivals) and (name not in usual or usual[name] != value)
    ]
    name = (PROBES.get(probe, probe) if run.cache_fingerprint else probe) + _MASKS[run.settings["mask"]]
    name += " + TransDARC" * (run.kind == "calibrated")
    return f"{name} ({', '.join(details)})" if details else name
