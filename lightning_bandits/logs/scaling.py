"""Turning a log's features into a network's inputs, the way they were in the log it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lightning_bandits.errors import BanditError
from lightning_bandits.logs.events import Events
from lightning_bandits.logs.log import ClickLog


@dataclass(frozen=True)
class Columns:
    names: list[str]
    mean: list[float]
    scale: list[float]

    def align(self, names: Sequence[str], values: np.ndarray, sparse: bool) -> np.ndarray:
        """Standardised columns in this order. A level or a sparse feature that the other log lacks is 0."""
        if list(names) != self.names:
            positions = {name: position for position, name in enumerate(names)}
            columns = {name.partition("=")[0] for name in names}
            aligned = np.zeros((len(values), len(self.names)), np.float32)
            for position, name in enumerate(self.names):
                column, is_level, _ = name.partition("=")
                if name in positions:
                    aligned[:, position] = values[:, positions[name]]
                elif not (sparse or (is_level and column in columns)):
                    raise BanditError(f"The policy was trained with the feature {column!r}, which is not here.")
            values = aligned
        if any(self.mean) or any(scale != 1 for scale in self.scale):
            values = values - np.array(self.mean, np.float32)
            values *= 1 / np.array(self.scale, np.float32)
        return values


@dataclass(frozen=True)
class LogScaling:
    user: Columns
    item: Columns

    @classmethod
    def of(cls, log: ClickLog, sample: np.ndarray | None) -> Self:
        """With a sample of the log's contexts, they are also centred and scaled to a mean length of 1."""
        features, names = log.item_features.astype(np.float64), log.item_feature_names
        numeric = np.array(["=" not in name for name in names], bool) & (features.std(0) > 0)
        mean, scale = np.where(numeric, features.mean(0), 0), np.where(numeric, features.std(0), 1)
        centre, spread = log.context_mean, log.context_scale
        if sample is not None:
            centre = sample.mean(0, dtype=np.float64)
            spread = spread * (np.sqrt((sample.var(0, dtype=np.float64) / spread**2).sum()) or 1)
        user = Columns(log.context_names, centre.tolist(), spread.tolist())
        return cls(user, Columns(names, mean.tolist(), scale.tolist()))

    def context(self, names: Sequence[str], values: np.ndarray, sparse: bool = False) -> np.ndarray:
        """A log with no user features gets one constant, so that the network has an input."""
        return self.user.align(names, values, sparse) if self.user.names else np.ones((len(values), 1), np.float32)

    def read(self, log: ClickLog, start: int, stop: int) -> Events:
        """Events whose context is the network's input."""
        if self.user.names and self.user.names == log.context_names:
            return log.read(start, stop, (self.user.mean, self.user.scale))
        events = log.read(start, stop)
        return replace(events, context=self.context(log.context_names, events.context))

    def item_features(self, log: ClickLog) -> np.ndarray:
        return self.item.align(log.item_feature_names, log.item_features, log.sparse)
