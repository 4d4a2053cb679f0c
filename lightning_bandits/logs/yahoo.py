"""The Yahoo! Front Page logs R6B and R6A, in which every candidate was equally likely to be shown.

R6B: `1317500000 id-2 0 |user 1 12 7 |id-1 |id-2`, with the indices of the user's features that are set.
R6A: `1241160900 2 0 |user 1:1 2:0.3 |1 1:1 2:0.6 |2 1:1 2:0.1`, with six numbers for users and items.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lightning_bandits.logs.checks import BadLine, BadLines, positions_in, quoted, read_number
from lightning_bandits.logs.events import Batch, Reading
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.logs.truth import load_truth
from lightning_bandits.tables.source import Block, peek_lines, read_blocks

R6B_FEATURES = [f"user_{index}" for index in range(1, 137)]
LINE = re.compile(r"\s*\d+\s+[^\s|]+\s+[^\s|]+\s*\|user[\s|]")

_R6A_WIDTH = 6
_INDICES = {b"%d" % (place + 1): place for place in range(len(R6B_FEATURES))}
_CLICKS = {b"0": 0, b"1": 1, b"0.0": 0, b"1.0": 1}


def read(paths: list[Path], format: LogFormat) -> Reading:
    # A first file may be empty.
    heads = (list(filter(LINE.match, peek_lines(path, 200, format.encoding))) for path in paths)
    lines = next(filter(None, heads))
    version_a = sum(":" in line for line in lines) > len(lines) / 2
    parser = _Parser(version_a, BadLines(format.skip_bad_lines))

    def batches() -> Iterator[Batch]:
        for source, path in enumerate(paths):
            for block in read_blocks(path, format.encoding):
                yield from parser.parse(source, path, block)
        reading.notes += parser.bad_lines.notes()

    reading = Reading(batches(), item_features=parser.item_features)
    if version_a:
        reading.number_names = R6B_FEATURES[:_R6A_WIDTH]
        reading.item_feature_names = [f"item_{place + 1}" for place in range(_R6A_WIDTH)]
    else:
        reading.flag_names = R6B_FEATURES
        reading.truth = load_truth(paths[0], lines[0]) if len(paths) == 1 else None
    return reading


class _Parser:
    def __init__(self, version_a: bool, bad_lines: BadLines) -> None:
        self.version_a, self.bad_lines = version_a, bad_lines
        self.item_features: dict[str, np.ndarray] = {}

    def parse(self, source: int, path: Path, block: Block) -> Iterator[Batch]:
        # Most of a line is its pool, and neighbours share theirs, so each is parsed once a block.
        known: dict[bytes, tuple[int, dict[str, int]]] = {}
        rows, index_of, version_a = [], _INDICES.__getitem__, self.version_a
        for line, text in enumerate(block.data.splitlines(), block.first_line):
            try:
                head, user, offered = text.split(b"|", 2)
                time, item, click = head.split()
                words = user.split()
                if words.pop(0) != b"user":
                    raise ValueError
                if (pool := known.get(offered)) is None:
                    pool = known[offered] = len(known), self._pool(offered)
                features = _pairs(words) if version_a else bytes(map(index_of, words))
                shown = pool[1][item.decode()]
                rows.append((line, float(int(time)), pool[0], shown, _CLICKS[click], features))
            except BadLine as cause:
                self.bad_lines.report(path, line, cause)
            except (ValueError, LookupError, OverflowError):
                if text.strip():
                    self.bad_lines.report(path, line, self._diagnose(text))
        if rows:
            *columns, users = zip(*rows, strict=True)
            lines, times, pool_of, positions, clicks = map(np.array, columns)
            pools = [list(members) for _, members in known.values()]
            nothing = np.empty((len(rows), 0), bool)
            yield Batch(
                source=np.full(len(rows), source),
                line=lines,
                time=times,
                numbers=np.array(users) if version_a else nothing,
                flags=nothing if version_a else _flags(users),
                pools=pools,
                pool=pool_of,
                shown=positions,
                click=clicks,
                propensity=1 / np.array([len(members) for members in pools])[pool_of],
            )

    def _pool(self, offered: bytes) -> dict[str, int]:
        if not self.version_a:
            items = [item.strip() for item in offered.decode().split("|")]
            if len(offered.replace(b"|", b" ").split()) > len(items):
                raise BadLine("a candidate has more than an id; are two lines joined?")
            return positions_in(items)
        entries = [entry.split() or [b""] for entry in offered.split(b"|")]
        positions = positions_in([words[0].decode() for words in entries])
        for item, (_, *words) in zip(positions, entries, strict=True):
            if len(words) > _R6A_WIDTH:
                raise BadLine(f"the candidate {quoted(item)} has more than {_R6A_WIDTH} features")
            # One article of the published log comes without its six features.
            if item not in self.item_features and len(words) == _R6A_WIDTH:
                self.item_features[item] = np.array(_pairs(words))
        return positions

    def _diagnose(self, text: bytes) -> str:
        """Why `parse` failed. It is worked out afterwards to keep that loop quick."""
        head, user, *rest = [part.split() for part in [*text.split(b"|", 2), b""]]
        if len(head) != 3 or user[:1] != [b"user"] or len(rest) < 2:
            return "expected `time item click |user features |candidate |candidate ...`"
        if not head[0].isdigit() or len(head[0]) > 20:
            return f"the time {quoted(head[0])} is not a whole number of seconds"
        if head[2] not in _CLICKS:
            return f"the click {quoted(head[2])} is not 0 or 1"
        if not self.version_a and (strays := [word for word in user[1:] if word not in _INDICES]):
            return f"the user feature {quoted(strays[0])} is not an index from 1 to {len(_INDICES)}"
        return f"the shown item {quoted(head[1])} is not among the candidates"


def _pairs(words: list[bytes]) -> list[float]:
    values = [0.0] * _R6A_WIDTH
    for word in words:
        index, _, value = word.partition(b":")
        if (place := _INDICES.get(index, _R6A_WIDTH)) >= _R6A_WIDTH:
            raise BadLine(f"the feature {quoted(word)} does not have an index from 1 to {_R6A_WIDTH}")
        values[place] = read_number(value, "the feature value")
    return values


def _flags(users: tuple[bytes, ...]) -> np.ndarray:
    flags = np.zeros((len(users), len(R6B_FEATURES)), bool)
    rows = np.repeat(np.arange(len(users)), list(map(len, users)))
    flags[rows, np.frombuffer(b"".join(users), np.uint8)] = True
    return flags
