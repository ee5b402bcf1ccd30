"""The action tables of EPIC-KITCHENS (Damen et al.), with a task each for verbs and nouns."""

import numpy as np

from tmask_cache.errors import UserError
from tmask_cache.manifest.columns import Columns
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet
from tmask_cache.manifest.table_files import read_sheet

_HEADERS = {"video": "video_id", "start_seconds": "start_timestamp", "end_seconds": "stop_timestamp"}
_TASKS = ("verb", "noun")
_UNUSED = ("uid", "narration", "start", "stop", "verb", "noun", "all_noun")


def read(sheet: Sheet, chosen: Columns) -> Annotations | None:
    """The timestamps are used, since the frame numbers count the dataset's extracted images, not a video's frames."""
    columns = {name: header for name, typed in _HEADERS.items() if (header := sheet.find(typed))}
    if len(columns) < len(_HEADERS) or not sheet.find("narration_id", "narration", "verb", "verb_class"):
        return None
    unused = [header for header in sheet.columns if header.lower().startswith(_UNUSED)]
    if "label" not in chosen and not sheet.find("label"):
        tasks = [task for task in _TASKS if sheet.find(f"{task}_class", task)]
        if not tasks:
            raise UserError(
                f"{sheet.path} is an EPIC-KITCHENS table without labels, as the test part's is. Import the training "
                "and validation tables."
            )
        count = len(sheet.rows)
        labels = [label for task in tasks for label in _labels(sheet, task)]
        sheet = sheet.take(np.tile(np.arange(count), len(tasks)))
        sheet = sheet.with_columns({"label": labels, "task": np.repeat(tasks, count)})
        columns |= {"label": "label", "task": "task"}
    form = "an EPIC-KITCHENS table, by its timestamps"
    return Annotations(sheet, form, columns, unused, name_key=str, default_task="verb", official=True)


def _labels(sheet: Sheet, task: str) -> list[str]:
    """Several words make one class. It is named by the dataset's table of classes if that is at hand."""
    labels = sheet.cells(f"{task}_class", task)
    tables = sorted(sheet.path.parent.glob(f"EPIC*_{task}_classes.csv"))
    if len(tables) != 1 or not sheet.find(f"{task}_class"):
        return labels
    classes = read_sheet(tables[0], {"id": [f"{task}_id"], "key": ["class_key"]}, ("id", "key"))
    names = dict(zip(classes.cells("id"), classes.cells("key"), strict=True))
    return [names.get(label, label) for label in labels]
