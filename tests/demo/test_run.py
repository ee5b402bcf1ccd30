import pytest

import tmask_cache as tc
from tmask_cache.commands import paper as study
from tmask_cache.demo.run import SETTINGS


def test_the_demo_keeps_to_its_own_workspace_ends_in_a_report_and_reuses_its_work(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMASK_WORKSPACE", str(tmp_path / "mine"))
    settings = SETTINGS.changed(backbone=backbone, image_size=56, epochs=1, pipeline="masking")
    first = tc.run_demo(compute=tc.Compute(device="cpu"), settings=settings, drivers=3)
    assert [path.name for path in tmp_path.iterdir()] == ["demo-workspace"]
    assert first.page == tmp_path / "demo-workspace/report/report.html"
    assert all(len(run.test.views) == 6 for run in first.runs)
    page = first.page.read_text(encoding="utf-8")
    assert "This data is synthetic" in page and "Accuracy against camera distance" in page and "Quoted" not in page

    monkeypatch.setattr(study, "build_report", lambda *_, **__: first)
    second = tc.run_demo(compute=tc.Compute(device="cpu"), settings=settings, drivers=3)
    assert (second.frames, {run.status for run in second.runs}) == (0, {"reused"})


def test_the_demo_leaves_another_datasets_workspace_alone(world):
    before = sorted(world.workspace.rglob("*"))
    with pytest.raises(tc.UserError, match="another dataset"):
        tc.run_demo(world.workspace)
    assert sorted(world.workspace.rglob("*")) == before
