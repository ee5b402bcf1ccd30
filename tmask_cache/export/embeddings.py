"""`export embeddings`: a run's embedding of each clip, to HDF5."""

import json

import h5py
import numpy as np
import pyarrow as pa

from tmask_cache.data.selection import CLIP_COLUMNS
from tmask_cache.export.result import Exported
from tmask_cache.export.tables import FORMAT_VERSION, HDF5, is_our_hdf5, with_seconds
from tmask_cache.predict.model import load_model
from tmask_cache.runs.current import Present
from tmask_cache.runs.record import load_run, run_workspace
from tmask_cache.settings import Compute
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.hdf5 import writing_hdf5
from tmask_cache.system.memory import Budget
from tmask_cache.train.scoring import apply_models

_CLIPS_AT_ONCE = 4096


def export_embeddings(
    run: PathLike,
    out: PathLike,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    cache: str | None = None,
    exclude_missing: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a run's embedding and logits for each of its training, validation and test clips.

    They are computed now, for the clips and labels of today's manifest.
    """
    found, compute = load_run(run, workspace), compute or Compute()
    path = destination(out, HDF5, [], is_our_hdf5, overwrite)
    budget = Budget.measure(choose_device(compute.device), compute.memory_gb)
    model = load_model(found, budget.device)
    data = Present(run_workspace(found, workspace)).trained_on(found, cache, exclude_missing)
    parts = [part.clips for part in (data.train, data.val, data.scored("test", found.identity.test_view))]
    rows, done = sum(map(len, parts)), 0
    about = {
        "format_version": FORMAT_VERSION,
        "content": "embeddings",
        "run": found.name,
        "settings": json.dumps(found.settings),
    }
    with writing_hdf5(path, about) as file:
        file.hdf5.create_dataset("classes", data=found.classes, dtype=h5py.string_dtype())
        for part in parts:
            for start in range(0, len(part), _CLIPS_AT_ONCE):
                clips = part.take(np.arange(start, min(start + _CLIPS_AT_ONCE, len(part))))
                (outputs,) = apply_models(found, [model], data, clips, budget)
                if not done:
                    file.check_room(rows * (outputs.embeddings[0].nbytes + outputs.logits[0].nbytes))
                table = with_seconds(clips.table.select(CLIP_COLUMNS), data.cache.videos)
                columns = {
                    name: (column.fill_null("") if column.type == pa.string() else column).to_numpy()
                    for name, column in zip(table.column_names, table.columns, strict=True)
                }
                file.put(rows, done, columns | {"embeddings": outputs.embeddings, "logits": outputs.logits})
                done += len(clips)
    return Exported(path, rows, path.stat().st_size)
