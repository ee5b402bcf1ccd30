"""Writing an HDF5 file a piece at a time, whole or not at all."""

import io
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from rich.filesize import decimal

from tmask_cache.errors import UserError
from tmask_cache.system.files import replacing


class _Sink(io.FileIO):
    """HDF5 cannot even close a file after a write has failed. So it is never told, and we raise the error ourselves."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        """HDF5 reads past the end and expects zeros there. It would follow stale bytes as pointers to text."""
        whole = memoryview(buffer).cast("B")
        count = super().readinto(whole) or 0
        whole[count:] = bytes(len(whole) - count)
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0

    def check(self) -> None:
        if self.error:
            raise self.error


@dataclass(frozen=True)
class RowWriter:
    path: Path
    hdf5: h5py.File
    _sink: _Sink

    def check_room(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.path.parent).free):
            raise UserError(
                f"{self.path} would take {decimal(size)}, and its disk has {decimal(free)} free. "
                "Choose another disk, or export less."
            )

    def put(self, rows: int, start: int, columns: Mapping[str, np.ndarray]) -> None:
        """Write from row `start` of datasets that have `rows` rows in all, making those that do not exist yet."""
        for name, values in columns.items():
            if name not in self.hdf5:
                dtype = h5py.string_dtype() if values.dtype == object else values.dtype
                self.hdf5.create_dataset(name, (rows, *values.shape[1:]), dtype)
            # NumPy converts to float16 far faster than HDF5 does.
            self.hdf5[name][start : start + len(values)] = values.astype(self.hdf5[name].dtype, copy=False)
            self._sink.check()


@contextmanager
def writing_hdf5(path: Path, attributes: Mapping[str, Any]) -> Iterator[RowWriter]:
    with replacing(path) as partial, _Sink(partial, "r+") as sink:
        try:
            with h5py.File(sink, "w") as file:
                file.attrs.update(attributes)
                yield RowWriter(path, file, sink)
        finally:
            sink.check()
