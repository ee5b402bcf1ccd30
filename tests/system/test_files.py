import errno
import fcntl

import numpy as np
from safetensors.numpy import save_file

from tmask_cache.system.files import replacing


def test_weights_are_as_readable_as_any_other_file(tmp_path):
    (tmp_path / "plain").touch()
    with replacing(tmp_path / "weights") as partial:
        save_file({"a": np.zeros(1)}, partial)
    assert (tmp_path / "weights").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_macos_is_asked_to_flush_the_drive_and_may_refuse(tmp_path, monkeypatch):
    asked = []

    def refuse(descriptor, command):
        asked.append(command)
        raise OSError(errno.ENOTSUP, "Operation not supported")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    with replacing(tmp_path / "file") as partial:
        partial.write_text("whole")
    assert asked == [51, 51] and (tmp_path / "file").read_text() == "whole"
