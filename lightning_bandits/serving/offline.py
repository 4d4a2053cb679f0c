"""Judging decisions that were served: opening a log or a store, and putting an agent to it."""

import json
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_bandits.config.settings import is_url, without_password
from lightning_bandits.errors import BanditError
from lightning_bandits.evaluation.seen import Overlap
from lightning_bandits.io.files import cache_folder
from lightning_bandits.logs.events import BadLines, Events
from lightning_bandits.logs.formats.frames import Record, json_records
from lightning_bandits.logs.log import ClickLog
from lightning_bandits.logs.open import open_log
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.logs.spool import Spool, temporary_folder

if TYPE_CHECKING:
    from lightning_bandits.serving.plugts import PlugTS

_LineReaders = dict[tuple[int, int], Callable[[], Record]]
"""By the numbers of its file and its line, a function that reads a line of a log."""


def open_source(
    source: str | Path, format: LogFormat | None = None, keep: Sequence[str] = ()
) -> ClickLog:
    """Open a file, a folder, a glob or a store's URL. The other arguments are `open_log`'s."""
    if is_url(source):
        return open_store(str(source), format, keep)
    return open_log(source, format, keep)


def name_of_source(source: str | Path) -> str:
    """Return what reports call a log: its file's name, or its URL without the password."""
    return without_password(str(source)) if is_url(source) else Path(source).name


def open_store(url: str, format: LogFormat | None = None, keep: Sequence[str] = ()) -> ClickLog:
    """Open a store's rewarded decisions, as they stand now, as a click log.

    They are copied into a private folder, which goes when the log does or the process ends.

    Args:
        url: The store, as it is given to `PlugTS`.
        format: Options for reading the log, as for `open_log`.
        keep: Further columns to keep, as for `open_log`.

    Raises:
        BanditError: If no decision in the store has had its reward yet.
    """
    # These need SQLAlchemy, which is an extra.
    from lightning_bandits.serving.store import read_store
    from lightning_bandits.serving.stores.database import describe

    name = describe(url)
    with ExitStack() as cleanup:
        try:
            folder = Path(cleanup.enter_context(temporary_folder()))
            path = folder / "decisions.jsonl"
            path.touch(mode=0o600)
            with path.open("w", encoding="utf-8") as file:
                file.writelines(f"{json.dumps(decision)}\n" for decision in read_store(url))
        except OSError as error:
            raise BanditError(f"Cannot copy {name} into {cache_folder()}: {error}.") from error
        if not path.stat().st_size:
            raise BanditError(f"No decision in {name} has had its reward yet.")
        log = open_log(path, format, keep, cache=folder)
        weakref.finalize(log, cleanup.pop_all().close)
    log.notes.insert(0, f"Read {len(log):,} rewarded decisions from {name}.")
    return log


class WrappedPolicy:
    """An agent in the form that `evaluate` can judge. The agent learns nothing from that.

    Args:
        agent: The agent to judge, with its exploration. For a decision in a slate, what counts is
            the agent's probability of putting each candidate at that position.
        inputs: Rebuilds the model's input, with a row for each candidate, from a decision's line
            of the log. That is a dict with `context`, `candidates` and so on. By default the
            inputs are those that were logged with `log_inputs=True`.
    """

    def __init__(self, agent: "PlugTS", inputs: Callable[[Record], Any] | None = None) -> None:
        self.agent = agent
        self.inputs = inputs
        self._log: ClickLog | None = None
        self._lines: _LineReaders = {}

    def probabilities_on(self, log: ClickLog, events: Events) -> np.ndarray:
        """Return how likely the agent is to choose each candidate, as (events, candidates).

        Args:
            log: An agent's decision log, or an opened store.
            events: Consecutive events of that log.
        """
        candidates = events.candidates
        probabilities = np.zeros(candidates.shape)
        decisions = self._decisions(log, events.start, events.start + len(events))
        for row, decision in enumerate(decisions):
            items = [log.items[code] for code in candidates[row] if code >= 0]
            try:
                probabilities[row, : len(items)] = self._probabilities(decision, items)
            except BanditError as error:
                raise BanditError(f"{log.where(events.start + row)}: {error}") from error
        return probabilities

    def overlap_with(self, log: ClickLog) -> Overlap | None:
        """Return where the log has events that the agent learned from, which would flatter it.

        The answer is None if it has learned rows that have no ids, as those from `learn`.
        """
        learner = self.agent._worker.learner
        shown = {row.id: row.item for row in learner.history if not row.trained_on}
        policy = getattr(learner.ranker, "policy", None)
        overlap = Overlap([]) if policy is None else policy.overlap_with(log)
        if overlap is None:
            return None

        positions = []
        namesakes = 0
        for position, decision in enumerate(self._decisions(log, 0, len(log)) if shown else []):
            if str(decision.get("id")) in shown:
                namesakes += 1
                if str(decision["item"]).startswith(str(shown[str(decision["id"])])):
                    positions.append(position)
        # Another log may number its decisions alike, but would not agree on all their items.
        if not positions or len(positions) < namesakes:
            return None if None in shown and not overlap.spans else overlap
        first = positions[0] if learner.history.is_whole else 0
        return Overlap([*overlap.spans, range(first, positions[-1] + 1)], overlap.scattered)

    def _decisions(self, log: ClickLog, start: int, stop: int) -> Iterator[Record]:
        """Yield the whole lines of those events."""
        if log is not self._log:
            self._lines = _index_lines(log)
            self._log = log
        for origin in log.origins(start, stop):
            yield self._lines[origin]() if origin in self._lines else {}

    def _probabilities(self, decision: Record, items: list[str]) -> np.ndarray:
        on_offer = decision.get("candidates")
        if not isinstance(on_offer, list) or list(map(str, on_offer)) != items:
            raise BanditError(
                "a wrapped model is judged on an agent's decision log or store, which this is not."
            )
        if self.inputs is None and decision.get("inputs") is None:
            raise BanditError(
                "the model's inputs were not logged. Serve with PlugTS(model, log_inputs=True), "
                "or give a function that rebuilds them from a decision: "
                "--inputs package.module.function, or inputs= in Python."
            )
        inputs = decision["inputs"] if self.inputs is None else self.inputs(decision)
        position = int(decision.get("position") or 1)
        names = None if self.agent.model is None else items  # Plain dicts have their own ids.
        context = decision.get("context")
        by_position = self.agent.slate_probabilities(inputs, position, items=names, context=context)
        return by_position[-1].numpy()


def _index_lines(log: ClickLog) -> _LineReaders:
    """Spool the log's whole lines for lookup, since events are in order of time and lines not."""
    spool = Spool()
    lines = {}
    for file_number, source in enumerate(log.sources):
        path = Path(source)
        if path.is_file():
            for line_number, record in json_records(path, LogFormat(), BadLines(skip=True), []):
                lines[file_number, line_number] = spool.keep(record)
    return lines
