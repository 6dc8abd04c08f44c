"""Disk-backed record storage."""

import os
import pickle
import tempfile
import weakref
from array import array
from typing import Any


class Spool:
    """An append-only list of pickled records in a temporary file, with random access."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  (unnamed, so it is deleted when closed)
        weakref.finalize(self, self._file.raw.close)  # skips the final flush, which fails on a full disk
        self._offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, record: Any) -> None:
        """Write `record` to the end of the file."""
        self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(record, pickle.HIGHEST_PROTOCOL)))

    def __getitem__(self, index: int) -> Any:
        self._file.flush()
        start = self._offsets[index]
        return pickle.loads(os.pread(self._file.fileno(), self._offsets[index + 1] - start, start))
