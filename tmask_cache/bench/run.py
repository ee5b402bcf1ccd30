"""`bench`: this machine's ceilings, then each piece of work beside its baseline."""

import functools
import logging
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tmask_cache.bench.commands import command_rows
from tmask_cache.bench.extraction import FLOPS_PER_FRAME, decoding_rows, extraction_rows, make_video
from tmask_cache.bench.finetuning import finetune_rows
from tmask_cache.bench.predicting import predict_rows
from tmask_cache.bench.storage import reading_rows
from tmask_cache.bench.timing import Rig, Row
from tmask_cache.bench.training import paper_shaped_data, training_rows
from tmask_cache.errors import UserError
from tmask_cache.runs.record import versions
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import DTYPES, backbone_precision, choose_device
from tmask_cache.system.progress import log
from tmask_cache.system.resources import cores
from tmask_cache.workspace import Workspace

GROUPS = ("training", "extraction", "decoding", "reading", "finetune", "predict", "commands")
QUICK_GROUPS = GROUPS[:-2]


@dataclass(frozen=True)
class Benchmark:
    machine: dict[str, str | int]
    ceilings: dict[str, float]
    rows: list[Row]


def matrix_gflops(rig: Rig, dtype: torch.dtype) -> float:
    """The best rate of large square products."""
    side = 64 if rig.small else 8192 if rig.device.type == "cuda" else 2048
    matrix = torch.randn(side, side, device=rig.device).to(dtype)
    return max(2 * side**3 / 1e9 / rig.seconds(lambda: matrix @ matrix.T) for _ in range(20))


def run_bench(
    workspace: PathLike | None = None,
    *,
    only: Sequence[str] = (),
    device: str = "auto",
    repeats: int | None = None,
    small: bool = False,
    quick: bool = False,
) -> Benchmark:
    """Synthetic inputs go to a temporary folder in the workspace, so that the disk measured is the one in use."""
    if unknown := [group for group in only if group not in GROUPS]:
        raise UserError(f"There is no benchmark {unknown[0]!r}. Give --only some of: {', '.join(GROUPS)}.")
    rig, root = Rig(choose_device(device), repeats or (1 if quick else 3), small, quick), Workspace(workspace).root
    precision = backbone_precision("auto", rig.device)
    gflops = matrix_gflops(rig, DTYPES[precision])
    ceilings = {
        f"matrix products in {precision}, GFLOP/s": gflops,
        "DINOv2-B at that rate, frames/s": gflops * 1e9 / FLOPS_PER_FRAME,
    }
    root.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="bench-", dir=root) as name:
        folder = Path(name)
        data = functools.cache(lambda: paper_shaped_data(folder / "paper-shaped", rig))
        groups: dict[str, Callable[[], Iterator[Row]]] = {
            "training": lambda: training_rows(data(), rig),
            "extraction": lambda: extraction_rows(make_video(folder, rig), rig),
            "decoding": lambda: decoding_rows(make_video(folder, rig), rig),
            "reading": lambda: reading_rows(data(), rig),
            "finetune": lambda: finetune_rows(folder / "pixels", rig),
            "predict": lambda: predict_rows(folder / "predict", rig),
            "commands": lambda: command_rows(folder / "large", data(), rig),
        }
        for group in only or (QUICK_GROUPS if quick else GROUPS):
            log.info(f"Timing {group}.")
            rows += _without_notes(groups[group])
    for row in rows:
        if row.baseline and row.unit in ("source frames/s", "MB/s"):
            ceilings[f"{row.baseline_is}, {row.unit}"] = row.baseline
    model = torch.cuda.get_device_name(rig.device) if rig.device.type == "cuda" else rig.device.type
    machine: dict[str, str | int] = {"device": model, "processor": platform.machine(), "cores": cores(), **versions()}
    return Benchmark(machine, ceilings, rows)


def _without_notes(rows: Callable[[], Iterator[Row]]) -> list[Row]:
    """What the product says about the synthetic inputs would only confuse."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        return list(rows())
    finally:
        log.setLevel(level)
