"""A name for a manifest's content, so that a stored result can tell when its labels have changed."""

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.manifest.clips import distinct
from tmask_cache.system.files import digest


def view_digests(clips: pa.Table) -> dict[str, str]:
    """A digest for each view of the clips of one task and split."""
    views = {view: clips.filter(pc.equal(clips["view"], view)) for view in distinct(clips["view"])}
    return {view: digest(rows.drop_columns(["task", "split"]).to_pydict()) for view, rows in views.items()}
