"""A labelled table, preprocessed and played row by row."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from pandas.util import hash_pandas_object

from lightning_bandits.core.randomness import generator
from lightning_bandits.datamodules.base import BanditDataModule
from lightning_bandits.environments.table import TableEnvironment
from lightning_bandits.errors import BanditError
from lightning_bandits.tables.encoder import Encoder, Style
from lightning_bandits.tables.labelled import LabelledTable
from lightning_bandits.tables.named import load_named


class TableDataModule(BanditDataModule):
    """Each class is an arm, and the right one pays 1. Every seed plays the rows once, in its own order.

    Args:
        table: The name of a data set, such as "digits", or what `tables.labelled.read_labelled` gives for a file.
        name: What reports call it.
        preprocessing: "recipe" for one-hot categories and standardised numbers, or "paper" for the paper's codes.
        rounds: How many rows to play; by default all.
        delay: Feedback comes in groups of this many rounds.
    """

    def __init__(
        self,
        table: LabelledTable | str,
        name: str = "table",
        preprocessing: Style = "recipe",
        rounds: int | None = None,
        delay: int = 1,
    ) -> None:
        super().__init__(rounds, delay)
        if isinstance(table, str):
            name, table = table if name == "table" else name, load_named(table)
        self.name, self.classes = name, table.classes
        self.encoder = Encoder.fit(table.features, preprocessing)
        self.features = torch.from_numpy(self.encoder.transform(table.features))
        self.labels = torch.tensor(table.labels, device="cpu")
        # Of the cells as they were read: their encoding may round differently on another machine.
        cells = hash_pandas_object(table.features, index=False).to_numpy()
        self._fingerprint = f"{hashlib.sha256(cells.tobytes() + table.labels.tobytes()).hexdigest()}/{preprocessing}"
        self.notes = list(dict.fromkeys([*table.notes, *self.encoder.notes]))

    def set_aside(self, rows: int, play_them: bool) -> None:
        """Split off random rows, the same ones for every seed, and keep either those or the rest."""
        if rows >= len(self.labels):
            raise BanditError(f"data.holdout is {rows:,}, but the table has only {len(self.labels):,} rows.")
        order = torch.randperm(len(self.labels), generator=generator(0, "holdout"), device="cpu")
        kept = order[:rows] if play_them else order[rows:]
        self.features, self.labels = self.features[kept], self.labels[kept]
        self._fingerprint += f"/{'only' if play_them else 'without'} {rows}"

    def environment(self, seeds: Sequence[int], device: torch.device, dtype: torch.dtype) -> TableEnvironment:
        return TableEnvironment(self.features.to(device, dtype), self.labels.to(device), len(self.classes), seeds)

    def fingerprint(self) -> str:
        return self._fingerprint

    def policy_inputs(self) -> dict[str, Any]:
        return {"arms": self.classes, "encoder": self.encoder.state()}
