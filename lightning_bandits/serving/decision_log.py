"""The decision log: a line of JSON for each decision that counts, kept true as rewards change."""

import json
import logging
import mmap
import os
import re
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.decisions import LOG_FORMAT, TrackedDecision, as_json, log_record

logger = logging.getLogger(__name__)

_REWARD_WIDTH = 24  # the longest that a float can be
_LINES_AT_ONCE = 256
_MOST_UNWRITTEN_BYTES = 2**30
_MOST_PLACES = 1_000_000


class _Place(NamedTuple):
    """Where a line was written. A file keeps its inode when it is renamed."""

    inode: int
    offset: int


class DecisionLog:
    """A file that is opened for each write, so it can be rotated or read at any time.

    A line ends in its reward, with room for any other, so a correction overwrites it in place.
    Lines that cannot be written wait in memory.
    """

    def __init__(self, path: str | Path) -> None:
        if "://" in str(path):
            raise BanditError("log must be a file. A database's URL goes to store.")
        self.path = Path(path).absolute()
        self._unwritten: OrderedDict[str, bytes] = OrderedDict()
        self._unwritten_bytes = 0
        self._places: OrderedDict[str, _Place] = OrderedDict()
        """Those of the newest lines that this process wrote, by id."""
        self._failure: str | None = None
        try:
            self._append(b"")  # A path that cannot be written should fail now.
        except OSError as error:
            raise BanditError(self._describe(error)) from error

    def check_room(self) -> None:
        """Refuse to go on if memory can hold no more lines, and the file still takes none."""
        if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
            self.write([])
        if self._unwritten_bytes > _MOST_UNWRITTEN_BYTES:
            raise BanditError(
                f"{self._failure} {len(self._unwritten):,} lines already wait in memory, so no "
                "more decisions are made until they can be written."
            )

    def write(self, decisions: list[TrackedDecision]) -> None:
        """Append a line for each decision, after any that are still waiting."""
        for decision in decisions:
            start, _, _ = as_json(log_record(decision)).rpartition(" ")
            line = f"{start} ".encode() + _reward_field(decision.reward) + b"}\n"
            self._unwritten[str(decision.id)] = line
            self._unwritten_bytes += len(line)
        if not self._unwritten:
            return
        with self._never_failing():
            while self._unwritten:
                page = list(islice(self._unwritten.items(), _LINES_AT_ONCE))
                inode, offset = self._append(b"".join(line for _, line in page))
                for id, line in page:
                    del self._unwritten[id]
                    self._unwritten_bytes -= len(line)
                    self._places[id] = _Place(inode, offset)
                    offset += len(line)
            self._failure = None
        while len(self._places) > _MOST_PLACES:
            self._places.popitem(last=False)

    def correct(self, id: str, reward: float | None, search: bool) -> None:
        """Change a line's reward.

        Args:
            id: The decision's id, as text.
            reward: What it has earned.
            search: Look for the line even if this process did not write it.
        """
        field = _reward_field(reward)
        if id in self._unwritten:
            self._unwritten[id] = self._unwritten[id][: -len(field) - 2] + field + b"}\n"
            return
        if not search and id not in self._places:
            return
        with self._never_failing():
            for path in self._files(id):
                for text, start, end in self._find(path, id):
                    stop = text.rfind(b"}", start, end)
                    # A line from a release that left no room stays as it is.
                    if text[stop - len(field) - 10 : stop - len(field)] == b'"reward": ':
                        text[stop - len(field) : stop] = field
                    return

    def erase(self, id: str) -> None:
        """Overwrite a line with spaces. Those join a neighbouring line, so none is left blank."""
        if id in self._unwritten:
            self._unwritten_bytes -= len(self._unwritten.pop(id))
            return
        with self._never_failing():
            for path in self._files(id):
                is_only_line = False
                for text, start, end in self._find(path, id):
                    previous_end = text.rfind(b"\n", 0, start)
                    is_only_line = previous_end < 0 and end + 1 == len(text)
                    blank = slice(start, end + 1) if previous_end < 0 else slice(previous_end, end)
                    text[blank] = b" " * (blank.stop - blank.start)
                if is_only_line:
                    os.truncate(path, 0)
        self._places.pop(id, None)

    def _files(self, id: str) -> Iterator[Path]:
        """Yield the log, and then the files beside it that rotating may have moved a line to.

        Those are the log's name with a number or a date after it, and the very file that the line
        was written to, under any name.
        """
        yield self.path
        numbered = re.compile(re.escape(self.path.name) + r"[-._][-._T\d]+")
        inode = self._places[id].inode if id in self._places else None
        for entry in list(os.scandir(self.path.parent)):
            is_rotated = numbered.fullmatch(entry.name) or entry.inode() == inode
            if is_rotated and entry.name != self.path.name:
                yield Path(entry)

    def _find(self, path: Path, id: str) -> Iterator[tuple[mmap.mmap, int, int]]:
        """Yield a file's bytes, with where the decision's line starts and ends, if it has one."""
        if not path.is_file() or not path.stat().st_size:
            return
        # The id may have been text or a number.
        openings = [f'{{"format": {LOG_FORMAT}, "id": {form},' for form in (json.dumps(id), id)]
        known = self._places.get(id)
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as text:
            for opening in map(str.encode, openings):
                limits = (known.offset, known.offset + len(opening)) if known else (0, len(text))
                start = text.rfind(opening, *limits)
                if start < 0 or text[text.rfind(b"\n", 0, start) + 1 : start].strip():
                    continue
                end = text.find(b"\n", start)
                if end > 0:
                    yield text, start, end

    def _append(self, data: bytes) -> _Place:
        """Write all of the data or none, and return where it starts."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "a+b", buffering=0, opener=_open_for_owner) as file:
            if not file.seekable():
                file.write(data)
                return _Place(0, 0)
            separator = b""
            if data and file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # A process was killed in the middle of a line.
                    separator = b"\n"
            written = file.write(separator + data)
            if written < len(separator + data):
                file.truncate(file.tell() - written)
                raise OSError("there is no room for another line")
            return _Place(os.fstat(file.fileno()).st_ino, file.tell() - len(data))

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._failure is None:
                logger.warning(f"{self._describe(error)} New lines wait in memory.")
            self._failure = self._describe(error)

    def _describe(self, error: OSError) -> str:
        return f"Cannot write the decision log {self.path}: {error.strerror or error}."


def _reward_field(reward: float | None) -> bytes:
    return json.dumps(reward).ljust(_REWARD_WIDTH).encode()


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
