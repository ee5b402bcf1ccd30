"""NVIDIA cards as the system sees them, and the build of PyTorch that they need. This loads no PyTorch."""

import os
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

DEVICE_FILES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# PyTorch's builds, newest first: the oldest driver that each runs on, and its compute capabilities times ten.
_BUILDS = {"cu130": (580, range(75, 130)), "cu126": (525, range(50, 100))}


def _ask_driver(field: str) -> str:
    """What nvidia-smi says of the first card. Empty if it cannot say."""
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return ""


def _lacks_driver(card: Path) -> bool:
    """A card that has a driver may belong to another container, job or virtual machine."""
    vendor, kind = ((card / name).read_text().strip() for name in ("vendor", "class"))
    unclaimed = (card / "driver").resolve().name in ("driver", "nouveau")
    return vendor == _NVIDIA and kind.startswith(_DISPLAY_CLASS) and unclaimed


def cards_hidden() -> bool:
    """CUDA reads the list up to its first entry that names no card, so "" and "-1" hide them all."""
    return not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))


def card_present() -> bool:
    """Whether there is a card that this process is meant to use, in working order or not."""
    return not cards_hidden() and (
        any(os.access(file, os.R_OK) for file in DEVICE_FILES.glob("nvidia[0-9]*"))
        or any(map(_lacks_driver, PCI_DEVICES.glob("*")))
        or bool(_ask_driver("name"))
    )


def remedy(installed_cuda: str | None, capability: int | None = None) -> str:
    """What to do about a card that PyTorch cannot use. `installed_cuda` is the version that it was built for."""
    if not (version := re.match(r"\d+", _ask_driver("driver_version"))):
        return "NVIDIA's driver does not answer. Install it, or restart after an update, until `nvidia-smi` works."
    driver = int(version[0])
    if capability is None and (digits := re.fullmatch(r"(\d+)\.(\d)", _ask_driver("compute_cap"))):
        capability = int(digits[1] + digits[2])
    needs = {build: oldest for build, (oldest, cards) in _BUILDS.items() if capability is None or capability in cards}
    if not needs:
        return "See https://pytorch.org/get-started/locally/ for a build that supports it."
    build = next((build for build, oldest in needs.items() if driver >= oldest), None)
    if build is None:
        return f"NVIDIA's driver is version {driver}. Update it to {max(needs.values())} or later."
    if build == f"cu{installed_cuda}".replace(".", ""):
        return "PyTorch's build suits the card and its driver, so check CUDA_VISIBLE_DEVICES and `nvidia-smi`."
    wheels = [f"{name}=={metadata.version(name).partition('+')[0]}+{build}" for name in ("torch", "torchvision")]
    install = [sys.executable, "-m", "pip", "install", *wheels, f"--index-url=https://download.pytorch.org/whl/{build}"]
    return f"Install the build for this card and its driver (version {driver}):\n  {shlex.join(install)}"
