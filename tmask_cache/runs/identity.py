"""What tells one run from another."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Final, Literal, Self

from tmask_cache.settings import TEST_WINDOWS, ProbeSettings
from tmask_cache.system.files import digest

if TYPE_CHECKING:
    from tmask_cache.data.selection import Selection

Kind = Literal["probe", "zero-shot", "finetuned", "calibrated", "adapted", "external"]
ZERO_SHOT: Final = "zero-shot"
CALIBRATED = "transdarc"
PREFIX = "calibration_"
TUNED = ("lr", "weight_decay", "delta", "tau", PREFIX + "lr", PREFIX + "weight_decay")
"""Settings whose values are chosen on validation clips."""
NETWORK = ("method", "version", "weights", "weights_digest", "crop", "brightness", "test_windows")
"""The recorded settings that only a network has."""

# The cache's fingerprint and the digest of the clips stand for these.
_STOOD_FOR = ("cache", "backbone", "exclude_missing")
# A later setting is left out while it has the value that earlier runs had. Else it would rename them all.
_EARLIER_VALUES: dict[str, Any] = {
    "probe_option": {},
    "mask_option": {},
    "keep_epoch": "best",
    "shots": None,
    "test_windows": TEST_WINDOWS,
}
_ADAPTATION = ("adapted_view", "adapted_pairs")
_LONGEST_WORD = 64


class RunIdentity(ProbeSettings):
    """A run's resolved settings. One that was made from another model's outputs gives only some of them.

    For a calibrated run, `probe` is the model whose embeddings were calibrated and `seed` is the head's.
    """

    split: int | None = None
    kind: Kind = "probe"
    cache_fingerprint: str | None = None
    calibration: dict[str, Any] = {}
    """TransDARC's settings, but for its seed."""
    network: dict[str, Any] = {}
    """Of a model that reads pixels: its method, starting weights and augmentation. `backbone` is then its own."""
    adapted_view: tuple[str, ...] = ()
    """Of an adapted run: the other cameras whose unlabelled footage it was trained on. They are not unseen."""
    adapted_pairs: str | None = None
    """A digest of that footage: its videos' content, spans and offsets."""

    @classmethod
    def from_record(cls, kind: Kind, cache_fingerprint: str | None, settings: Mapping[str, Any]) -> Self:
        known = (*ProbeSettings.model_fields, *_ADAPTATION)
        given = {name: value for name, value in settings.items() if name in known}
        calibration = {name.removeprefix(PREFIX): value for name, value in settings.items() if name.startswith(PREFIX)}
        given["probe"] = settings.get("base_probe", settings["probe"])
        if network := {name: settings[name] for name in NETWORK if name in settings}:
            given["network"] = network
        return cls(**given, kind=kind, cache_fingerprint=cache_fingerprint, calibration=calibration)

    @classmethod
    def of_other_model(cls, name: str, selection: "Selection") -> Self:
        chosen = {"task": selection.task, "split": selection.split, "train_view": selection.train_views}
        return cls().changed(kind="external", probe=name, mask="none", seed=0, **chosen)

    @property
    def test_windows(self) -> int:
        return self.network.get("test_windows", TEST_WINDOWS)

    def recorded(self) -> dict[str, Any]:
        """The `settings` of run.json."""
        values = self.model_dump(mode="json", include=set(self.given(ProbeSettings)))
        if self.kind == "calibrated":
            values |= {"probe": CALIBRATED, "base_probe": self.probe}
        if self.kind == "adapted":
            values |= self.model_dump(mode="json", include=set(_ADAPTATION))
        return values | self.network | {PREFIX + name: value for name, value in self.calibration.items()}

    def deciding(self) -> dict[str, Any]:
        """The recorded settings that decide the result, given the cache and the clips."""
        stood_for = {*_STOOD_FOR, "layer"}
        if self.network:  # Its cache says nothing of its backbone, and a digest stands for the file of its weights.
            stood_for = stood_for - {"backbone"} | {"weights"}
        return {
            name: value
            for name, value in self.recorded().items()
            if name not in stood_for and (name, value) not in _EARLIER_VALUES.items()
        }

    def method(self, *without: str) -> dict[str, Any]:
        """Equal for runs that differ only in the named settings and in the views that they were asked to score.

        Each split has pairs of its own, so those do not make another method.
        """
        values = self.deciding() | {"kind": self.kind, "cache": self.cache_fingerprint}
        return {name: value for name, value in values.items() if name not in (*without, "test_view", "adapted_pairs")}

    def probe_name(self, training_data: str, tau: float | None, code: str | None) -> str:
        identity = [[self.deciding(), self.cache_fingerprint, training_data], tau, code]
        words = [self.probe] if self.network or self.kind == ZERO_SHOT else [self.probe, self.mask]
        return "-".join([*map(_word, words), digest(identity)[:12]])

    def calibrated_name(self, base: str) -> str:
        """`base` is a run's name, or a digest of a file's embeddings."""
        return f"{CALIBRATED}-{_word(self.probe)}-{digest([base, self.deciding() | dict.fromkeys(_STOOD_FOR)])[:12]}"

    def adapted_name(self, base: str) -> str:
        """`base` is the name of the run that labels the pairs."""
        return f"adapted-{_word(self.probe)}-{digest([base, self.deciding()])[:12]}"

    def external_name(self, logits: str) -> str:
        """The digest of the logits is in it, so that a second file under one name destroys nothing."""
        return f"external-{_word(self.probe)}-{digest([self.deciding(), logits])[:12]}"


def _word(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]+", "-", name.rpartition(":")[2])[:_LONGEST_WORD]
