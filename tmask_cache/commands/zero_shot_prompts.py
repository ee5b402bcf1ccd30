"""The texts that stand for each class in `zero-shot`."""

from collections.abc import Sequence
from pathlib import Path

from tmask_cache.commands.zero_shot_settings import TEMPLATE
from tmask_cache.errors import UserError, some
from tmask_cache.finetune.networks.text import as_words
from tmask_cache.manifest.sheet import header_key
from tmask_cache.manifest.table_files import WORKBOOK_SUFFIXES, NoHeader, open_text, read_lines, read_sheet

MAX_PROMPTS = 100_000
_COLUMNS = {"label": ("class", "activity", "action"), "prompt": ("text", "description")}
_NAME = "{}"


def class_prompts(path: Path | None, classes: Sequence[str], labels: Sequence[str]) -> list[list[str]]:
    """For each class. A table may also name `labels` that have no training clips, and so are no class."""
    try:
        found = _from_table(path, classes, labels) if path else [[TEMPLATE]] * len(classes)
    except NoHeader:
        if path is None or path.suffix.lower() in WORKBOOK_SUFFIXES:
            raise
        found = [_templates(path)] * len(classes)
    if (count := sum(map(len, found))) > MAX_PROMPTS:
        raise UserError(f"{path} makes {count:,} prompts; the limit is {MAX_PROMPTS:,}. Give fewer.")
    named = zip(map(as_words, classes), found, strict=True)
    return [sorted(prompt.replace(_NAME, words) for prompt in prompts) for words, prompts in named]


def _templates(path: Path) -> list[str]:
    with open_text(path) as file:
        if not file.read().strip():
            raise UserError(f"{path} holds no prompts. Write one in each line, as in: {TEMPLATE}")
    sheet = read_lines(path)
    lines = sheet.columns["line"].to_pylist()
    expected = f"{_NAME} for the class name in every line, or else a table with the columns label and prompt"
    sheet.refuse("line", [_NAME not in line for line in lines], expected)
    return lines


def _from_table(path: Path, classes: Sequence[str], labels: Sequence[str]) -> list[list[str]]:
    sheet = read_sheet(path, _COLUMNS, list(_COLUMNS))
    keys = [header_key(label) for label in labels]
    # A label may be typed in any case and spacing, where that leaves no doubt.
    loosely = {key: label for key, label in zip(keys, labels, strict=True) if keys.count(key) == 1}
    prompts: dict[str, list[str]] = {label: [] for label in labels}
    typed = sheet.text("label", required=True).to_pylist()
    meant = [label if label in prompts else loosely.get(header_key(label)) for label in typed]
    sheet.refuse("label", [label is None for label in meant], f"one of the labels {some(labels)}")
    for label, prompt in zip(meant, sheet.text("prompt", required=True).to_pylist(), strict=True):
        prompts[str(label)].append(prompt)
    if lacking := [label for label in classes if not prompts[label]]:
        raise UserError(f"{path} has no prompt for {some(lacking)}. Give each class at least one row.")
    return [prompts[label] for label in classes]
