"""Vowpal Wabbit's `cb_adf` text: an event is a `shared` line and a line an action, then a blank line."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lightning_bandits.io.limits import MAX_CANDIDATES, MAX_FEATURES
from lightning_bandits.logs.checks import (
    SMALLEST_PROPENSITY,
    BadLine,
    BadLines,
    check_candidate_count,
    quoted,
    read_number,
)
from lightning_bandits.logs.events import Batch, Reading
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.tables.reader import check_size
from lightning_bandits.tables.source import read_blocks

_LABELLED = re.compile(r"\s*\w+:[-+.\w]+(:[-+.\w]*)?(\s+[^\s|]*\s*)?\|")
_BATCH = 2048
_COUNTED_NAMES = 200_000

_Features = dict[str, float]


class _Event(NamedTuple):
    source: int
    line: int
    shared: _Features
    items: list[str]
    actions: list[_Features]
    shown: int
    reward: float
    propensity: float


def recognises(lines: list[str]) -> bool:
    starts = {line.strip().partition("|")[0].strip() for line in lines}
    return "shared" in starts or ("" in starts and any(map(_LABELLED.match, lines)))


def read(paths: list[Path], format: LogFormat) -> Reading:
    """Two passes: the first finds which features there are."""
    bad_lines, notes = BadLines(format.skip_bad_lines), list[str]()
    in_shared, in_actions = Counter[str](), Counter[str]()
    for event in _events(paths, format, bad_lines):
        _count(in_shared, [event.shared])
        _count(in_actions, event.actions)
    context, described = _most_common(in_shared, "shared", notes), _most_common(in_actions, "action", notes)
    item_features: dict[str, np.ndarray] = {}

    def batches() -> Iterator[Batch]:
        events = _events(paths, format, BadLines(skip=True))
        while batch := list(islice(events, _BATCH)):
            for event in batch:
                for item, features in zip(event.items, event.actions, strict=True):
                    if item not in item_features:
                        item_features[item] = _dense(features, described)
            check_size(len(item_features), len(described), "The table of distinct actions and their features")
            source, line, shared, pools, _, shown, reward, propensity = zip(*batch, strict=True)
            yield Batch(
                source=np.array(source),
                line=np.array(line),
                time=np.zeros(len(batch)),
                numbers=np.array([_dense(features, context) for features in shared]),
                flags=np.empty((len(batch), 0), bool),
                pools=pools,
                pool=np.arange(len(batch)),
                shown=np.array(shown),
                click=np.array(reward),
                propensity=np.array(propensity),
            )

    return Reading(batches(), list(context), [], list(described), item_features, notes + bad_lines.notes(), sparse=True)


def _count(counts: Counter[str], examples: list[_Features]) -> None:
    for features in examples:
        counts.update(features.keys() if len(counts) < _COUNTED_NAMES else features.keys() & counts.keys())


def _most_common(counts: Counter[str], kind: str, notes: list[str]) -> dict[str, int]:
    if len(counts) > MAX_FEATURES:
        notes.append(f"Kept the {MAX_FEATURES:,} most frequent of the {kind} features.")
    kept = sorted(name for name, _ in counts.most_common(MAX_FEATURES))
    return {name: column for column, name in enumerate(kept)}


def _dense(features: _Features, columns: dict[str, int]) -> np.ndarray:
    row = np.zeros(len(columns), np.float32)
    for name in features.keys() & columns.keys():
        row[columns[name]] = features[name]
    return row


def _events(paths: list[Path], format: LogFormat, bad_lines: BadLines) -> Iterator[_Event]:
    for source, path in enumerate(paths):
        for paragraph in _paragraphs(path, format):
            shared, items, actions = _Features(), [], list[_Features]()
            labels: list[tuple[int, float, float]] = []
            try:
                for line, text in paragraph:
                    label, tag, features = _parse_line(text)
                    if label == "shared":
                        if line != paragraph[0][0]:
                            raise BadLine("a shared line must start an event, after a blank line")
                        shared = features
                        continue
                    if label:
                        if labels:
                            raise BadLine("the event has a second label; a blank line may be missing")
                        labels.append((len(actions), *_outcome(label)))
                    # The label's action number means nothing, so an action is known by what describes it.
                    items.append(tag or _spelt(features) or str(len(actions)))
                    actions.append(features)
                    check_candidate_count(len(actions))
                line = paragraph[0][0]
                if not labels:
                    raise BadLine("no action of the event has an action:cost:probability label")
                shown, reward, propensity = labels[0]
                if format.uniform and np.isnan(propensity):
                    propensity = 1 / len(actions)
            except BadLine as cause:
                bad_lines.report(path, line, cause)
            else:
                line += shown + len(paragraph) - len(actions)
                yield _Event(source, line, shared, items, actions, shown, reward, propensity)


def _paragraphs(path: Path, format: LogFormat) -> Iterator[list[tuple[int, str]]]:
    paragraph: list[tuple[int, str]] = []
    for block in read_blocks(path, format.encoding):
        for line, text in enumerate(map(bytes.decode, block.data.splitlines()), block.first_line):
            if not text.strip():
                if paragraph:
                    yield paragraph
                paragraph = []
            elif len(paragraph) <= MAX_CANDIDATES + 1:  # Enough to be refused, without filling memory.
                paragraph.append((line, text))
    if paragraph:
        yield paragraph


def _parse_line(text: str) -> tuple[str, str, _Features]:
    """The label, the tag, and the features under the names `namespace^feature`."""
    head, *sections = text.split("|")
    words = head.split()
    label = words.pop(0) if words and (words[0] == "shared" or ":" in words[0]) else ""
    if not sections or len(words) > 1:
        raise BadLine("expected `action:cost:probability tag |namespace features`, or the part from the bar")
    features: _Features = {}
    for section in sections:
        entries = section.split()
        namespace, scale = _entry(entries.pop(0)) if section[:1].strip() else ("", 1.0)
        for name, value in map(_entry, entries):
            name = f"{namespace}^{name}" if namespace else name
            features[name] = features.get(name, 0) + scale * value
    for value in features.values():
        read_number(value, "the feature value")
    return label, "".join(words).removeprefix("'"), features


def _entry(word: str) -> tuple[str, float]:
    name, colon, value = word.partition(":")
    try:
        return name, float(value) if colon else 1.0
    except ValueError:
        return f"{name}={value}", 1.0  # A word after the colon is a category's level.


def _outcome(label: str) -> tuple[float, float]:
    _, cost, probability = [*label.split(":", 2), ""][:3]
    propensity = read_number(probability, "the propensity") if probability else np.nan
    if probability and not SMALLEST_PROPENSITY <= propensity <= 1:
        raise BadLine(f"the propensity {quoted(probability)} is not above 0 and at most 1")
    return 0.0 - read_number(cost, "the cost"), propensity


def _spelt(features: _Features) -> str:
    return " ".join(name if value == 1 else f"{name}:{value}" for name, value in sorted(features.items()))
