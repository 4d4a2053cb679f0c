"""Checking what a caller passes in, before any of it can reach learned state."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.networks.probe import Inputs
from lightning_bandits.errors import BanditError

Candidates = Tensor | np.ndarray | Mapping[str, Any]
"""(K, ...) features of K candidates, or a dict of them."""
Values = Tensor | np.ndarray | Sequence[Any]
"""One value for each candidate."""

_HALF = torch.float16, torch.bfloat16
_LARGEST_REWARD = 1e15  # Adam squares a gradient in float32


@dataclass(slots=True)
class Request:
    inputs: Inputs
    count: int
    mask: np.ndarray | None
    items: list[str] | None
    context: dict[str, Any] | None


class Layout:
    """The names, row shapes and types of the first candidates. The history can hold no others."""

    def __init__(self, device: torch.device, floats: torch.dtype, example: Inputs | None = None) -> None:
        self._device, self._floats = device, floats
        named = {} if example is None else example if isinstance(example, dict) else {None: example}
        self._rows: dict[Any, Any] = {name: (v.shape[1:], v.dtype, v.device) for name, v in named.items()}

    def like(self, example: Inputs) -> "Layout":
        return Layout(self._device, self._floats, example)

    def read(self, candidates: Candidates) -> tuple[Inputs, int]:
        """Finite tensors in this layout, and their number of rows."""
        given: Mapping[Any, Any] = candidates if isinstance(candidates, (dict, Mapping)) else {None: candidates}
        if given.keys() != self._rows.keys():
            if self._rows:
                form = "one tensor" if None in self._rows else f"a dict of {', '.join(self._rows)}"
                raise BanditError(f"The candidates must be {form}, as the earlier ones were.")
            if given is candidates and not all(isinstance(name, str) for name in given):
                raise BanditError("The keys of a dict of candidates must be strings.")
        tensors, counts = {}, set()
        for name, values in given.items():
            shape = values.shape if type(values) is Tensor and not values.requires_grad else None
            if not shape or (shape[1:], values.dtype, values.device) != self._rows.get(name):
                values = self._convert(name, values)
                shape = values.shape
            if values.dtype.is_floating_point and not all_finite(as_array(values)):
                row = (~values.isfinite()).nonzero()[0, 0]
                raise BanditError(f"{_describe(name)} have a NaN or infinite value in row {row}.")
            tensors[name] = values
            counts.add(shape[0])
        if len(counts) != 1 or 0 in counts:
            shapes = ", ".join(str(tuple(values.shape)) for values in tensors.values())
            raise BanditError(f"Every input needs a row for each of at least one candidate, but got {shapes or {}}.")
        return tensors.get(None, tensors), counts.pop()

    def _convert(self, name: str | None, values: Any) -> Tensor:
        what = _describe(name)
        try:
            tensor = torch.atleast_1d(torch.as_tensor(values, device=self._device).detach())
        except (TypeError, ValueError, RuntimeError) as error:
            raise BanditError(f"{what} must be a tensor or an array of numbers: {error}.") from error
        if name not in self._rows:
            return tensor.to(self._floats) if tensor.is_floating_point() else tensor
        shape, dtype, _ = self._rows[name]
        if tensor.shape[1:] != shape:
            raise BanditError(
                f"{what} have rows of shape {tuple(tensor.shape[1:])}, but earlier ones had {tuple(shape)}."
            )
        if not dtype.is_floating_point and torch.promote_types(tensor.dtype, dtype) != dtype:
            raise BanditError(f"{what} are {tensor.dtype}, but earlier ones were {dtype}.")
        return tensor.to(dtype)


def _describe(name: str | None) -> str:
    return "The candidates" if name is None else f"The candidates' {name!r}"


def as_array(values: Tensor) -> np.ndarray:
    """A view where that is possible. Half precision, which NumPy is poor at, becomes single."""
    values = values.float() if values.dtype in _HALF else values
    return values.numpy() if values.is_cpu else values.cpu().numpy()


def all_finite(values: np.ndarray) -> bool:
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)


def join_inputs(parts: list[Any]) -> Inputs:
    if isinstance(parts[0], dict):
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return torch.cat(parts)


def read_mask(mask: Values | None, count: int) -> np.ndarray | None:
    if mask is None:
        return None
    offered = np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask)
    if offered.shape != (count,) or offered.dtype != bool:
        raise BanditError(f"mask must hold True or False for each of the {count} candidates.")
    if not offered.any():
        raise BanditError("mask leaves no candidate on offer.")
    return offered


def read_items(items: Values | None, count: int) -> list[str] | None:
    if items is None:
        return None
    names = list(map(str, items.tolist() if isinstance(items, Tensor | np.ndarray) else items))
    if len(names) != count or len(set(names)) != count or "" in names:
        raise BanditError(f"items must hold a different name for each of the {count} candidates.")
    return names


def read_context(context: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """A copy in plain values, so that writing the log cannot fail on it later."""
    if context is None:
        return None
    try:
        return json.loads(json.dumps(dict(context), allow_nan=False, default=lambda value: value.item()))
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise BanditError(f"context must be a dict of finite numbers and text: {error}.") from error


def read_reward(reward: Any, loss: str) -> float:
    try:
        value = math.nan if isinstance(reward, str | bytes) else float(reward)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        value = math.nan
    if not abs(value) <= _LARGEST_REWARD:
        raise BanditError(f"A reward must be a finite number within ±{_LARGEST_REWARD:g}, but is {reward!r}.")
    if loss == "logistic" and not 0 <= value <= 1:
        raise BanditError(f"The logistic loss needs rewards from 0 to 1, not {value}. Use loss='squared'.")
    return value
