import numpy as np
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler

import tmask_cache as tc


def test_centring_scores_each_views_centred_embeddings_and_saves_nothing(world):
    run = world.train(probe="attn")
    before = {path: path.read_bytes() for path in run.folder.iterdir()}
    found = world.json("evaluate", run.name, "--centre")
    assert "test" not in found
    assert "not the paper's protocol" in world.cli("evaluate", run.name, "--centre").stdout
    assert {path: path.read_bytes() for path in run.folder.iterdir()} == before

    weight = load_file(run.folder / "weights.safetensors")["classifier.weight"]
    for view in ("front", "side"):
        rows = [row for row in run.predictions().to_pylist() if (row["view"], row["part"]) == (view, "test")]
        centred = StandardScaler(with_std=False).fit_transform([row["embedding"] for row in rows])
        predicted = np.array(run.classes)[(centred @ weight.T).argmax(1)]
        expected = 100 * balanced_accuracy_score([row["label"] for row in rows], predicted)
        assert found["centred_test"]["views"][view]["balanced"] == pytest.approx(expected)


def test_centring_refuses_a_view_of_two_clips_and_other_options(world):
    def two_side_clips(text):
        lines = text.splitlines()
        return "\n".join([line for line in lines if ",side," not in line] + lines[-2:])

    world.edit_manifest(two_side_clips)
    run = world.train(probe="linear")
    with pytest.raises(tc.UserError, match=r"at least 3 test clips .* side"):
        tc.centred_results(run.name, world.workspace)
    assert "nothing else" in world.cli("evaluate", run.name, "--centre", "--part", "val").stderr


def test_centring_refuses_scores_of_annotations_that_have_changed(world):
    run = world.train(probe="linear")
    world.edit_manifest(lambda text: text.replace("side/s5.mp4,left", "side/s5.mp4,right"))
    with pytest.raises(tc.UserError, match="annotations of side have changed"):
        tc.centred_results(run.name, world.workspace)
