"""Runs gathered into methods: those that differ only in seed, split and values chosen on validation clips."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeVar, get_args

from tmask_cache.cache.identity import Identity
from tmask_cache.finetune.networks.methods import METHODS
from tmask_cache.runs.choice import choose_on_validation
from tmask_cache.runs.code import Code
from tmask_cache.runs.identity import PREFIX, TUNED, Kind, RunIdentity
from tmask_cache.runs.record import Run
from tmask_cache.system.files import digest
from tmask_cache.transdarc.settings import CalibrationSettings

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

NO_MASK, T_MASK, CONTROL = "none", "tmask", "random"
_MASKS = {NO_MASK: "no mask", T_MASK: "T-Mask", CONTROL: "random mask"}
_PROBES = {
    "linear": "Linear",
    "attn": "Attention",
    "self-attn": "Self-attention",
    "step": "STEP",
    "tempo": "Tempo",
    "flow": "Flow",
}
_TITLES = _PROBES | {name: method.title for name, method in METHODS.items()} | {"zero-shot": "Zero-shot"}
_SETUP = ("sampling", "frames", "fps", "epochs", "batch_size", "balance", "augment", "flip", "min_frames")
_ENCODING = {"image_size": "{} px", "fit": "fit {}", "precision": "encoded in {}", "storage": "stored as {}"}
COMPONENTS = {
    "rare_samples": "Rare-to-common",
    "common_samples": "Common-to-common",
    "augment": "Augmented",
    "mine_every": "Mining",
}
"""Of TransDARC, by the setting whose 0 switches each off."""


@dataclass(frozen=True, eq=False)
class Method:
    facts: dict[str, str]
    """The words that name the cache, sampling, schedule and splits. Only methods of one setup are like for like."""
    layer: int | None
    name: str
    runs: list[Run]
    """With the values chosen on validation clips; by split, then seed."""
    candidates: list[Run]
    """With every value that was tried, and that diverged on no seed of its split."""

    @property
    def setup(self) -> str:
        return ", ".join(self.facts.values())

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def identity(self) -> RunIdentity:
        return self.first.identity

    @property
    def masked(self) -> bool:
        return self.identity.mask != NO_MASK

    @property
    def family(self) -> tuple[str, str | None]:
        """Equal for methods that differ in their mask alone."""
        return method_key(self.first, "mask", "mask_option"), Code.read(self.first.code).probe

    @property
    def title(self) -> str:
        return f"{self.name}; {self.setup}"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_split(runs: Iterable[Run]) -> list[list[Run]]:
    return list(grouped(runs, lambda run: run.identity.split).values())


def splits_of(runs: Iterable[Run]) -> str | None:
    return ", ".join(map(str, sorted({run.identity.split or 0 for run in runs}))) or None


def listed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(listed, value)) or "all"
    return f"{value:g}" if isinstance(value, float) else str(value)


def in_order(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (run.identity.split, run.identity.seed))


def method_key(run: Run, *without: str) -> str:
    """Equal for the runs of one method, and of methods that differ only in the named settings."""
    return digest(run.identity.method(*TUNED, "seed", "split", *without))


def alike(items: Iterable[T], run_of: Callable[[T], Run], *without: str) -> list[list[T]]:
    """Groups that differ only in the named settings, and in the rule for the epoch where that went with them.

    `--keep-epoch auto` goes by the number of validation clips, which each split and choice of views has its own of.
    """

    def place(item: T) -> str:
        return repr([getattr(run_of(item).identity, name) for name in without])

    groups: list[list[T]] = []
    for same in grouped(items, lambda item: method_key(run_of(item), "keep_epoch", *without)).values():
        by_rule = grouped(same, lambda item: run_of(item).identity.keep_epoch).values()
        apart = sum(len(set(map(place, ruled))) for ruled in by_rule) == len(set(map(place, same)))
        groups += [same] if apart else by_rule
    return groups


def at_any_layer(run: Run) -> str | None:
    return Identity(**run.cache_identity).at_any_layer if run.cache_identity else None


def mask_name(identity: RunIdentity) -> str:
    return _with_options(_MASKS.get(identity.mask, identity.mask), identity.mask_option)


def shots_name(identity: RunIdentity) -> str:
    return f", {identity.shots:,}-shot" if identity.shots else ""


def gather(runs: Sequence[Run]) -> list[Method]:
    """The methods among the comparable runs of one task and training view, in the order of the tables."""
    families = alike(runs, lambda run: run, "split")
    found = [(chosen, tried) for tried in families if (chosen := in_order(choose_on_validation(tried)))]
    caches = {run.name: Identity(**run.cache_identity) for run in runs if run.cache_identity}
    # An early cache does not record its backbone's depth. Another cache of the same weights may.
    depths = {cache.weights: cache.blocks for cache in caches.values() if cache.blocks}
    layers = {name: cache.block or depths.get(cache.weights) for name, cache in caches.items()}
    setups = [_setup_facts(chosen, [other for other, _ in found], layers) for chosen, _ in found]
    methods = []
    for (chosen, tried), facts in zip(found, setups, strict=True):
        peers = [other[0].identity for (other, _), theirs in zip(found, setups, strict=True) if theirs == facts]
        values = grouped(tried, lambda run: digest(run.identity.method("seed"))).values()
        stable = [run for seeds in values if all(run.status == "done" for run in seeds) for run in seeds]
        methods.append(Method(facts, layers.get(chosen[0].name), _name(chosen[0].identity, peers), chosen, stable))

    def place(method: Method) -> tuple[object, ...]:
        s, backbone = method.identity, method.facts["backbone"]
        setup = get_args(Kind).index(s.kind), "dinov2" not in backbone, backbone, method.layer or 0, method.setup
        probe = [*_TITLES, s.probe].index(s.probe), s.probe, s.train_queries or 0, s.shots or 0
        return *setup, *probe, method.name.replace(f" + {mask_name(s)}", ""), method.masked, s.mask, method.name

    return sorted(methods, key=place)


def _backbone(run: Run) -> str:
    name = run.cache_identity["backbone"] if run.cache_identity else "Other models"
    return _short(str(run.identity.backbone) if run.identity.network else name)


def _short(name: str) -> str:
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _network_words(identity: RunIdentity) -> str:
    """A frozen backbone's own weights go without saying."""
    weights = _short(identity.network["weights"])
    return "with adapters" if weights == "published" else f"from {weights}" + " weights" * ("." not in weights)


def _setup_facts(runs: list[Run], methods: list[list[Run]], layers: dict[str, int | None]) -> dict[str, str]:
    """The backbone, and whatever else tells this setup from another."""
    run, facts = runs[0], {"backbone": _backbone(runs[0])}
    probes = [other[0] for other in methods if other[0].cache_identity]
    if cache := run.cache_identity:
        same_model = [other for other in probes if _backbone(other) == facts["backbone"]]
        # Pixels have no layer or number type to compare with those of tokens.
        rivals = [
            (other.cache_identity or {}) | ({} if _reads_alike(other, run) else _without_picture(cache))
            for other in same_model
        ]
        facts |= {"network": _network_words(run.identity)} if run.identity.network else {}
        if Identity(**cache).early_block or any(rival["layer"] != cache["layer"] for rival in rivals):
            facts["layer"] = f"layer {layers[run.name] or 'last'}"
        facts |= {k: words.format(cache[k]) for k, words in _ENCODING.items() if any(r[k] != cache[k] for r in rivals)}
        if any(rival.get("regions") != cache.get("regions") for rival in rivals):
            facts["regions"] = " ".join(f"region {one}" for one in Identity(**cache).region) or "whole frames"
        same = (rival for rival in rivals if all(rival.get(k) == cache.get(k) for k in (*_ENCODING, "regions")))
        alike = {Identity(**rival).at_any_layer for rival in same}
        facts |= {"cache": f"cache {str(run.cache_fingerprint)[:8]}"} if len(alike) > 1 else {}
        for name in _SETUP:
            value, idle = getattr(run.identity, name), name == "fps" and run.identity.sampling == "spread"
            having = [other for other in probes if name in other.settings]  # Zero-shot has no schedule.
            if not idle and name in run.settings and any(getattr(other.identity, name) != value for other in having):
                facts[name] = f"{name.replace('_', ' ')} {listed(value)}"
    facts |= {"kind": run.kind} if run.kind in ("calibrated", "adapted", "zero-shot") else {}
    return facts | ({"splits": f"splits {splits_of(runs)}"} if len(set(map(splits_of, methods))) > 1 else {})


def _reads_alike(one: Run, other: Run) -> bool:
    return bool(one.identity.network) == bool(other.identity.network)


def _without_picture(cache: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in cache.items() if name not in ("image_size", "fit", "regions")}


def _with_options(name: str, options: dict[str, Any]) -> str:
    words = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in options.items()]
    return f"{name}({', '.join(sorted(words))})" if words else name


def _name(identity: RunIdentity, peers: list[RunIdentity]) -> str:
    """The probe and mask, and whatever else tells it from the same probe in its setup."""
    probe, queries = identity.probe, identity.train_queries
    named = ["seed", "split", "train_view", "adapted_view", "shots", "cache"]
    named += ["mask", "mask_option", "probe_option", "train_queries"]
    rivals = [peer for peer in peers if peer.probe == probe and bool(peer.shots) == bool(identity.shots)]
    # A calibration's defaults go without saying, and so does its using all the variants that there are.
    usual = CalibrationSettings().model_dump() | {"augment": max(peer.calibration.get("augment", 0) for peer in rivals)}
    details = [f"{queries} queries"] * bool(queries) + [
        f"{name.removeprefix(PREFIX).replace('_', ' ')} {listed(value)}"
        for name, value in identity.method(*TUNED, *_SETUP, *named).items()
        if any(rival.method().get(name) != value for rival in rivals)
        and not (name.startswith(PREFIX) and usual.get(name.removeprefix(PREFIX)) == value)
    ]
    words = [_with_options(_TITLES.get(probe, probe) if identity.cache_fingerprint else probe, identity.probe_option)]
    words += [mask_name(identity)] * (identity.mask != NO_MASK) + ["TransDARC"] * (identity.kind == "calibrated")
    adapted = f", adapted to {' and '.join(identity.adapted_view)}" * bool(identity.adapted_view)
    return " + ".join(words) + f" ({', '.join(details)})" * bool(details) + shots_name(identity) + adapted
