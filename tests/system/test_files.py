import numpy as np
from safetensors.numpy import save_file

from tmask_cache.system.files import replacing


def test_weights_are_as_readable_as_any_other_file(tmp_path):
    (tmp_path / "plain").touch()
    with replacing(tmp_path / "weights") as partial:
        save_file({"a": np.zeros(1)}, partial)
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "plain").stat().st_mode
