"""A file of named arrays that is written in pieces and read in ranges.

Its layout is each array's bytes in turn, then a JSON description, then that description's length.
It is one file so that a rename replaces it whole, while whoever has the old one open reads on.
"""

import json
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

import numpy as np

_ALIGNMENT = 64
_LENGTH_BYTES = 8


class ColumnWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._spools: dict[str, IO[bytes]] = {}
        self._layout: dict[str, dict[str, Any]] = {}

    def append(self, name: str, rows: np.ndarray) -> None:
        if name not in self._spools:
            # Beside the result, because the system's temporary folder may be held in memory.
            self._spools[name] = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
            weakref.finalize(self, self._spools[name].close)
            self._layout[name] = {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]]}
        self._spools[name].write(rows.tobytes())
        self._layout[name]["shape"][0] += len(rows)

    def finish(self, facts: dict[str, Any]) -> None:
        with self._path.open("wb") as file:
            for name, spool in self._spools.items():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._layout[name]["offset"] = file.tell()
                with spool:
                    spool.seek(0)
                    shutil.copyfileobj(spool, file, 1 << 20)
            description = json.dumps({"layout": self._layout, "facts": facts}).encode()
            file.write(description + len(description).to_bytes(_LENGTH_BYTES))


class ColumnFile:
    """Opening raises OSError or ValueError if the file is absent or cut short."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._file.seek(-_LENGTH_BYTES, os.SEEK_END)
        length = int.from_bytes(self._file.read())
        self._file.seek(-_LENGTH_BYTES - length, os.SEEK_END)
        description = json.loads(self._file.read(length))
        self._layout = description["layout"]
        self.facts: dict[str, Any] = description["facts"]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return ColumnFile, (self.path,)

    def read(self, name: str, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        layout = self._layout[name]
        if 0 in layout["shape"]:
            return np.empty(layout["shape"], layout["dtype"])[rows]
        # Mapped anew each time: the pages of a lasting map would pile up in the process's memory.
        mapped = np.memmap(self._file, layout["dtype"], "r", layout["offset"], tuple(layout["shape"]))
        return np.array(mapped[rows])
