import pyarrow.parquet as pq

import tmask_cache as tc
from tests.backbones import tiny
from tests.worlds import SIZE


def test_a_video_backbone_is_adapted_and_the_new_camera_keeps_its_region(world, pairs, tmp_path):
    tiny.vjepa2(tmp_path / "video", crop_size=SIZE, patch_size=14, hidden_size=64)
    asked = {"backbone": str(tmp_path / "video"), "region": "turned=0,0,0.75,1", "view": "front", "augment": 1}
    cache = world.without_caches().extract(**asked).cache
    base = world.train(probe="flow", augment=1, epochs=2)
    # The last event is a whole recording, which the run cuts into windows.
    table = pairs("s0")
    table.write_text(table.read_text() + "front/s1.mp4,front,long,,\nturned/s1.mp4,turned,long,,\n")
    run = tc.adapt_run(base, table, compute=tc.Compute(device="cpu"))
    assert run.status == "done" and "turned" in run.test.views
    used = pq.read_table(run.folder / "pairs.parquet")["video"].to_pylist()
    assert sum(name.endswith("turned/s1.mp4") for name in used) > 1
    videos = tc.open_cache(cache).videos
    assert all(videos[name].region == ((0, 0, 0.75, 1) if "turned/" in name else None) for name in used)
