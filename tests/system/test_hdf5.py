"""HDF5 through a file object of ours."""

import h5py
import numpy as np

from tmask_cache.system.hdf5 import _Sink, writing_hdf5


def test_past_the_end_there_are_zeros_as_hdf5_expects(tmp_path):
    (tmp_path / "short").write_bytes(b"ab")
    with _Sink(tmp_path / "short", "r+") as sink:
        sink.readinto(buffer := bytearray(b"stale"))
    assert buffer == b"ab\0\0\0"


def test_pieces_of_text_and_numbers_read_back(tmp_path):
    names, numbers = np.array([f"é{n}" for n in range(9000)], object), np.arange(9000)
    with writing_hdf5(tmp_path / "x.h5", {"content": "test"}) as file:
        for start in range(0, 9000, 700):
            file.put(9000, start, {"name": names[start : start + 700], "number": numbers[start : start + 700]})
    with h5py.File(tmp_path / "x.h5") as read:
        assert read["name"].asstr()[:].tolist() == names.tolist() and read["number"][:].tolist() == numbers.tolist()
