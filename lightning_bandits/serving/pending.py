"""Decisions that await their rewards."""

from collections import OrderedDict
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from torch import Tensor

from lightning_bandits.errors import BanditError
from lightning_bandits.networks.probe import Inputs
from lightning_bandits.serving.requests import as_array, join_inputs

Row = np.ndarray | dict[str, np.ndarray]


@dataclass(slots=True)
class Waiting:
    id: int
    time: float
    row: Row
    """(1, ...): a copy of the chosen candidate."""
    candidates: list[str] | int
    """The names of those on offer, or their number if they are simply 0, 1, 2 and so on."""
    item: str
    propensity: float | None
    context: dict[str, Any] | None
    place: int | None
    """In a slate, counted from 1."""


class Pending:
    def __init__(self) -> None:
        self.next_id = 0
        self._waiting: OrderedDict[int, Waiting] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, waiting: Waiting) -> None:
        self._waiting[waiting.id] = waiting
        self.next_id = waiting.id + 1

    def find(self, id: Any) -> Waiting:
        if isinstance(id, bool) or not hasattr(id, "__index__") or not 0 <= int(id) < self.next_id:
            raise BanditError(f"There is no decision with the id {id!r}.")
        if int(id) not in self._waiting:
            raise BanditError(f"Decision {id} has had its reward already, or has expired.")
        return self._waiting[int(id)]

    def remove(self, decisions: list[Waiting]) -> None:
        for decision in decisions:
            del self._waiting[decision.id]

    def overdue(self, room: int, made_by: float) -> list[Waiting]:
        """The oldest, for as long as more than `room` would be left or they were made by that time."""
        found: list[Waiting] = []
        for decision in self._waiting.values():
            if len(self._waiting) - len(found) <= room and decision.time > made_by:
                break
            found.append(decision)
        return found

    def state_dict(self) -> dict[str, Any]:
        """Columns, with the rows joined: a file is slow to hold thousands of tiny tensors."""
        columns = {f.name: [getattr(one, f.name) for one in self._waiting.values()] for f in fields(Waiting)}
        rows = columns.pop("row")
        return {"next_id": self.next_id, "columns": columns, "rows": join_inputs(rows) if rows else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for index in range(len(state["columns"]["id"])):
            values = {name: column[index] for name, column in state["columns"].items()}
            self.add(Waiting(row=copy_row(state["rows"], index), **values))
        self.next_id = state["next_id"]


def copy_row(inputs: Inputs, index: int) -> Row:
    """A view would keep the whole request alive. Small tensors that live long would fragment the heap."""
    if isinstance(inputs, dict):
        return {name: _copy(values, index) for name, values in inputs.items()}
    return _copy(inputs, index)


def _copy(values: Tensor, index: int) -> np.ndarray:
    return as_array(values)[index, None].copy() if values.is_cpu else as_array(values[index, None])
