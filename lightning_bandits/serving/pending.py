"""Decisions that await their rewards."""

from collections import OrderedDict
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from lightning_bandits.core.networks.probe import Inputs
from lightning_bandits.errors import BanditError
from lightning_bandits.serving.requests import as_array


@dataclass(slots=True)
class Waiting:
    id: int
    time: float
    candidates: list[str] | int
    """The names of those on offer, or their number if they are simply 0, 1, 2 and so on."""
    item: str
    propensity: float | None
    context: dict[str, Any] | None
    place: int | None
    """In a slate, counted from 1."""


class Pending:
    """The chosen candidates' rows are copied into reused slots of one table per input.

    An array for each would be simpler, but small blocks that outlive a model's large ones fragment the heap
    by hundreds of megabytes.
    """

    def __init__(self) -> None:
        self.next_id = 0
        self._waiting: OrderedDict[int, tuple[Waiting, int]] = OrderedDict()
        self._tables: dict[Any, np.ndarray] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, decision: Waiting, inputs: Inputs, row: int) -> None:
        slot = self._free.pop() if self._free else len(self._waiting)
        for name, values in inputs.items() if isinstance(inputs, dict) else [(None, inputs)]:
            chosen = as_array(values)[row] if values.is_cpu else as_array(values[row])
            if slot == len(table := self._tables.get(name, ())):
                self._tables[name] = np.empty((2 * slot + 64, *chosen.shape), chosen.dtype)
                self._tables[name][:slot] = table if slot else 0
            self._tables[name][slot] = chosen
        self._waiting[decision.id] = decision, slot
        self.next_id = decision.id + 1

    def find(self, id: Any) -> Waiting:
        if isinstance(id, bool) or not hasattr(id, "__index__") or not 0 <= int(id) < self.next_id:
            raise BanditError(f"There is no decision with the id {id!r}.")
        if int(id) not in self._waiting:
            raise BanditError(f"Decision {id} has had its reward already, or has expired.")
        return self._waiting[int(id)][0]

    def overdue(self, room: int, made_by: float) -> list[Waiting]:
        """The oldest, for as long as more than `room` would be left or they were made by that time."""
        found: list[Waiting] = []
        for decision, _ in self._waiting.values():
            if len(self._waiting) - len(found) <= room and decision.time > made_by:
                break
            found.append(decision)
        return found

    def rows(self, decisions: list[Waiting]) -> Inputs:
        slots = [self._waiting[decision.id][1] for decision in decisions]
        rows = {name: torch.from_numpy(table[slots]) for name, table in self._tables.items()}
        return rows.get(None, rows)

    def remove(self, decisions: list[Waiting]) -> None:
        self._free += [self._waiting.pop(decision.id)[1] for decision in decisions]

    def state_dict(self) -> dict[str, Any]:
        decisions = [decision for decision, _ in self._waiting.values()]
        columns = {field.name: [getattr(one, field.name) for one in decisions] for field in fields(Waiting)}
        return {"next_id": self.next_id, "columns": columns, "rows": self.rows(decisions)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for row in range(len(state["columns"]["id"])):
            decision = Waiting(**{name: column[row] for name, column in state["columns"].items()})
            self.add(decision, state["rows"], row)
        self.next_id = state["next_id"]
