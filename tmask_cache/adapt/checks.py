"""Which rows of a table of pairs may be trained on."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.data.clips import CachedClips
from tmask_cache.data.pair_leaks import PairLeaks
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import distinct, flags
from tmask_cache.manifest.draft import where
from tmask_cache.system.progress import log


def paired(rows: pa.Table, own_views: list[str]) -> pa.Table:
    """The events that have both one of the run's cameras and another, with `own` marking the rows of the first."""
    own = flags(pc.is_in(rows["view"], pa.array(own_views)))
    both = np.logical_and(*(flags(pc.is_in(rows["event"], rows["event"].filter(side))) for side in (own, ~own)))
    wanted = f"a row of the run's camera ({some(own_views)}) and a row of another"
    if not both.any():
        raise UserError(
            f"No event in {rows['file'][0]} has both {wanted}. Its views are {some(distinct(rows['view']), 20)}. "
            "Give the rows that show one moment the same event, and name the run's camera as the manifest does."
        )
    if unpaired := distinct(rows["event"].filter(~both)):
        log.info(f"Leaving out {len(unpaired):,} events, since each needs {wanted}: {some(unpaired, 5)}.")
    return rows.append_column("own", pa.array(own)).filter(both)


def check_footage(rows: pa.Table, data: CachedClips) -> None:
    """Refuse what shares anything with the test part, and say what cannot be checked."""
    leaks = PairLeaks(rows, data.manifest, data.cache.videos)
    if found := leaks.shared(data.task, data.split, "test"):
        raise UserError(
            f"{where(rows, found[0])} {found[1]}. The test scores would then not be of unseen footage. Keep only the "
            f"rows of people who are not tested in split {data.split}."
        )
    _refuse_other_views(rows, leaks.annotated)
    if found := leaks.shared(data.task, data.split, "val"):
        log.info(
            f"{where(rows, found[0])} {found[1]}. The validation clips choose nothing in an adapted run, but its "
            "validation score is not of unseen footage."
        )
    named = leaks.annotated.filter(leaks.annotated["subject"].is_valid())
    known = flags(rows["subject"].is_valid()) | flags(pc.is_in(rows["content"], named["content"]))
    if nameless := sorted(set(distinct(rows["event"])) - set(distinct(rows["event"].filter(known)))):
        log.info(
            f"{len(nameless):,} events name no person, so it cannot be checked that they show nobody of the test part: "
            f"{some(nameless, 3)}. A `subject` column allows that."
        )


def _refuse_other_views(rows: pa.Table, annotated: pa.Table) -> None:
    """The run would label the wrong side, or a camera would get another's region and range."""
    views: dict[int, set[str]] = {}
    for pair in annotated.group_by(["content", "view"]).aggregate([]).to_pylist():
        views.setdefault(pair["content"], set()).add(pair["view"])
    for row, pair in enumerate(rows.select(["content", "view", "video"]).to_pylist()):
        if pair["view"] not in (known := views.get(pair["content"], {pair["view"]})):
            raise UserError(
                f"{where(rows, row)} has the view {pair['view']}, and the manifest has {pair['video']} as "
                f"{some(sorted(known))}. Name each camera as the manifest does."
            )
