import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tmask_cache as tc


def shown(folder):
    """As TensorBoard reads it, and without its repair of steps that were written twice."""
    events = EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()
    return {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def recorded(run):
    curve = tc.load_run(run).curve()
    return {name: [(e["epoch"], pytest.approx(e[name])) for e in curve] for name in curve[0] if name != "epoch"}
