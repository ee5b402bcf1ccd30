"""What stands for the code of a run's probe and mask. It is one text in run.json, and part of the run's name."""

from typing import NamedTuple, Self

_BETWEEN = ", mask "


class Code(NamedTuple):
    probe: str | None
    mask: str | None

    @classmethod
    def read(cls, recorded: str | None) -> Self:
        probe, _, mask = (recorded or "").partition(_BETWEEN)
        return cls(probe or None, mask or None)

    def recorded(self) -> str | None:
        return f"{self.probe or ''}{_BETWEEN}{self.mask}" if self.mask else self.probe
