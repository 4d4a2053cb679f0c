"""A log's events as the examples that an agent learns from before its first round."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch

from lightning_bandits.core.types import Examples, Rounds
from lightning_bandits.errors import BanditError
from lightning_bandits.evaluation.leaks import refuse_leaks
from lightning_bandits.evaluation.seen import SeenEvents
from lightning_bandits.logs.encoding import CONTEXT_PREFIX, LogEncoders
from lightning_bandits.logs.log import ClickLog
from lightning_bandits.logs.open import read_cells
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.serving.offline import name_of_source, open_source
from lightning_bandits.tables import cells
from lightning_bandits.tables.encoder import Encoder
from lightning_bandits.tables.source import check_size


@dataclass(frozen=True)
class WarmStart:
    """N logged events, in the terms of the data that is then played.

    Args:
        context: (N, d) encoded features.
        arms: (N,) the numbers of the arms or items that were shown.
        rewards: (N,) what they earned.
        seen: The traces by which `evaluate` knows the log's events.
        fingerprint: Text that changes with the events.
        notes: How the log was read.
    """

    context: np.ndarray
    arms: np.ndarray
    rewards: np.ndarray
    seen: SeenEvents
    fingerprint: str
    notes: list[str]

    @classmethod
    def for_table(
        cls, source: str | Path, format: LogFormat, encoder: Encoder, arms: list[str]
    ) -> Self:
        """Read a log that has a table's columns, and whose items are its arms."""
        # The table's encoder reads the cells, so the log's own reader needs no feature.
        format = format.model_copy(update={"user_features": []})
        log = open_source(source, format)
        context = encoder.transform(_logged_rows(log, format, encoder))
        position_of = {cells.spelling_key(arm): position for position, arm in enumerate(arms)}
        position_of |= {arm: position for position, arm in enumerate(arms)}
        numbers = [
            position_of.get(item, position_of.get(cells.spelling_key(item), -1))
            for item in log.items
        ]
        items, _ = log.outcomes(0, len(log))
        return cls._of(source, log, context, np.array(numbers)[items], arms)

    @classmethod
    def for_replay(
        cls, source: str | Path, format: LogFormat, encoders: LogEncoders, arms: list[str]
    ) -> Self:
        """Read a log that has the columns of the one to be replayed. It need not be uniform."""
        log = open_source(source, format.model_copy(update={"uniform": False}))
        refuse_leaks(log)
        check_size(len(log), encoders.user.width, "The log for the warm start")
        events = encoders.read(log, 0, len(log))
        position_of = {arm: position for position, arm in enumerate(arms)}
        # A version that the replayed log lacks counts as its item's newest.
        versions = zip(encoders.version_names(log), log.version_items.tolist(), strict=True)
        numbers = [
            position_of.get(name, position_of.get(log.items[item], -1)) for name, item in versions
        ]
        shown = events.pools_of_versions[events.pool, events.shown]
        return cls._of(source, log, events.context, np.array(numbers)[shown], arms)

    def __len__(self) -> int:
        return len(self.arms)

    def examples(self, seeds: int, device: torch.device, dtype: torch.dtype) -> Examples:
        """Return the same examples for every seed."""

        def for_all_seeds(values: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(values, dtype=dtype, device=device).expand(seeds, *values.shape)

        context = for_all_seeds(self.context, dtype)
        arms = for_all_seeds(self.arms[:, None], torch.long)
        return Examples(Rounds(context, arms=arms), for_all_seeds(self.rewards, dtype))

    @classmethod
    def _of(
        cls,
        source: str | Path,
        log: ClickLog,
        context: np.ndarray,
        numbers: np.ndarray,
        arms: list[str],
    ) -> Self:
        """Keep the events whose item is an arm. The others have the number -1."""
        name = name_of_source(source)
        is_known = numbers >= 0
        if not is_known.any():
            raise BanditError(
                f"The items of {name}, such as {cells.listed(log.items[:3])}, are none of the "
                f"arms {cells.listed(arms, 5)}."
            )
        notes = [f"Warm start: {is_known.sum():,} events of {name}.", *log.notes]
        if not is_known.all():
            notes.append(f"Left out {(~is_known).sum():,} event(s) whose item is no arm.")
        _, rewards = log.outcomes(0, len(log))
        # The cells are rounded, since their encoding may differ in the last digits elsewhere.
        checksum = abs(context).mean(dtype=float)
        return cls(
            context=context[is_known],
            arms=numbers[is_known],
            rewards=rewards[is_known],
            seen=SeenEvents.of(log, len(log)),
            fingerprint=f"{log.fingerprint} {checksum:.4g}",
            notes=notes,
        )


def _logged_rows(log: ClickLog, format: LogFormat, encoder: Encoder) -> pd.DataFrame:
    """Return each event's cells in the encoder's columns."""
    names = [column.name for column in encoder.columns]
    check_size(len(log), len(names), "The log for the warm start")
    # Lists stay whole in the columns that are ignored, and a table's encoder wants them so.
    frames = read_cells(log, format.model_copy(update={"ignore": names}))
    rows = pd.concat(_wanted_columns(frames, names))
    lacking = [name for name in names if name not in rows]
    if lacking:
        raise BanditError(f"The log for the warm start lacks the table's {cells.listed(lacking)}.")
    return rows.loc[log.origins(0, len(log))].droplevel(0)


def _wanted_columns(
    frames: Iterable[tuple[int, pd.DataFrame]], names: list[str]
) -> Iterable[pd.DataFrame]:
    """Yield the named columns under those names, indexed by file and line."""
    name_of = {cells.name_key(name): name for name in names}
    for source, frame in frames:
        columns = {}
        # A field of the context comes last, so that it wins over a decision's own `time`.
        for name in sorted(frame, key=lambda name: name.startswith(CONTEXT_PREFIX)):
            key = cells.name_key(name.removeprefix(CONTEXT_PREFIX))
            if key in name_of:
                columns[name_of[key]] = frame[name]
        index = pd.MultiIndex.from_product([[source], frame.index])
        yield pd.DataFrame(columns, frame.index).set_axis(index)
