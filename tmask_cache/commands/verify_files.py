"""The part of `verify` that lies outside the caches: the manifest, runs, thresholds and strips."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.csv
from PIL import Image
from safetensors import safe_open

from tmask_cache.commands.list import being_written, run_states
from tmask_cache.errors import DamagedFile, UserError
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.record import CHECKPOINT, CURVE, MASKS, PREDICTIONS, RECORD, WEIGHTS, Run
from tmask_cache.runs.thresholds import Threshold, stored_thresholds
from tmask_cache.system.command_line import command_line
from tmask_cache.system.records import Record
from tmask_cache.system.tensors import load_tensors
from tmask_cache.transdarc.record import CALIBRATION, EMBEDDING_SAMPLE
from tmask_cache.workspace import Workspace


@dataclass
class Checked:
    files: int = 0
    without_checksum: int = 0
    mendable: list[str] = field(default_factory=list)
    lasting: list[str] = field(default_factory=list)
    """Faults that `repair` leaves, each with its remedy."""

    def passed(self, checksum: bool = True) -> None:
        self.files += checksum
        self.without_checksum += not checksum


def check_files(workspace: Workspace, repair: bool) -> Checked:
    checked, spare = Checked(), sorted(workspace.strips.glob("[!.]*.safetensors"))
    if workspace.manifest.exists():
        try:
            load_manifest(workspace)
            checked.passed()
        except UserError as error:
            checked.lasting.append(str(error))
    for folder, _, run, problem in run_states(workspace, None):
        if being_written("run", folder):
            continue
        spare += [*folder.glob(CHECKPOINT), *sorted(folder.glob("train_embeddings.*.safetensors"))]
        if run:
            _check_run(run, checked)
        elif problem:
            checked.lasting.append(f"{problem} `{command_line('remove', folder)}` deletes the run.")
        elif (folder / PREDICTIONS).exists():
            remedy = f"Run `{command_line('remove', folder)}`, and make the run again."
            checked.lasting.append(f"{folder / RECORD} is missing. {remedy}")
    for path in spare:
        try:
            checked.passed(_tensors_have_checksum(path))
        except DamagedFile:
            checked.mendable.append(f"{path} is damaged. It is made again when it is needed")
            if repair:
                path.unlink(missing_ok=True)
    thresholds, damaged = stored_thresholds(workspace)
    checked.lasting += damaged.values()
    for threshold in thresholds:
        _check_threshold(threshold, threshold.path(workspace), checked, repair)
    return checked


def _check_run(run: Run, checked: Checked) -> None:
    checked.passed(_record_has_checksum(run.folder / RECORD))
    # The first release did not list a run's files.
    expected = {
        PREDICTIONS: run.validation or run.test,
        MASKS: run.test and any(scores.masked_fraction for scores in run.test.views.values()),
        CURVE: run.kind not in ("external", "zero-shot"),
        WEIGHTS: run.kind != "external" and run.status == "done",
        **dict.fromkeys((CALIBRATION, EMBEDDING_SAMPLE), run.kind == "calibrated" and run.status == "done"),
    }
    for name in dict.fromkeys([*run.checksums, *(name for name, due in expected.items() if due)]):
        try:
            with run.reading(name) as path:
                if name not in run.checksums:
                    _parse(run, path)
            checked.passed(name in run.checksums)
        except DamagedFile as error:
            checked.lasting.append(str(error))


def _parse(run: Run, path: Path) -> None:
    if path.name == PREDICTIONS:
        run.predictions()
    elif path.suffix == ".safetensors":
        load_tensors(path, "pt")
    elif path.name == CURVE:
        if b"\0" in path.read_bytes() or "epoch" not in pyarrow.csv.read_csv(path).column_names:
            raise DamagedFile
    else:
        Record.read(path)


def _check_threshold(threshold: Threshold, record: Path, checked: Checked, repair: bool) -> None:
    checked.passed(_record_has_checksum(record))
    if not (path := record.with_suffix(".png")).exists():
        return
    try:
        with Image.open(path) as picture:
            picture.verify()  # Each chunk of a PNG has a checksum.
        checked.passed()
    except (OSError, SyntaxError, ValueError):
        checked.mendable.append(f"{path} is damaged. It can be drawn again from its record")
        if repair:
            from tmask_cache.commands.fit_threshold import draw_histogram

            draw_histogram(threshold, path)


def _record_has_checksum(path: Path) -> bool:
    return "checksum" in json.loads(path.read_bytes())


def _tensors_have_checksum(path: Path) -> bool:
    """Raises if they fail it."""
    load_tensors(path, "pt")
    with safe_open(path, "np") as file:
        return "tmask_cache" in (file.metadata() or {})
