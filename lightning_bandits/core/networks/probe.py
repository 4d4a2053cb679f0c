"""Running someone's module and reading its layers, without leaving a trace on it.

Shapes: N rows that the module scores independently of each other.
"""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from lightning_bandits.errors import BanditError, suggestion

Inputs = Tensor | dict[str, Tensor]
Tap = Callable[[Tensor, Tensor], Tensor | None]
"""Is given a layer's input and output, and may return another output."""


def map_inputs(change: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    if isinstance(inputs, dict):
        return {name: change(values) for name, values in inputs.items()}
    return change(inputs)


def count_rows(inputs: Inputs) -> int:
    return (next(iter(inputs.values())) if isinstance(inputs, dict) else inputs).shape[0]


def find_head(module: nn.Module, name: str | None, outputs: int) -> str:
    """The name of the Linear that the module ends in."""
    layers = dict(module.named_modules())
    choices = [key for key, layer in layers.items() if isinstance(layer, nn.Linear) and layer.out_features == outputs]
    wanted, listing = f"nn.Linear(..., {outputs})", ", ".join(map(repr, choices))
    if not choices:
        raise BanditError(f"The model must end in an {wanted}, but {type(module).__name__} has none.")
    if name is None:
        # Only a Sequential says in which order its layers run.
        parent = layers[choices[-1].rpartition(".")[0]]
        in_one_sequence = isinstance(parent, nn.Sequential) and {layers[key] for key in choices} <= {*parent}
        if len(choices) > 1 and not in_one_sequence:
            raise BanditError(f"The model's last layer is ambiguous. Set head to one of {listing}.")
        return choices[-1]
    if name not in choices:
        raise BanditError(
            f"The head {name!r} is not an {wanted}.{suggestion(name, choices)} The choices are {listing}."
        )
    return name


@dataclass
class Probe:
    module: nn.Module
    head: str
    logistic: bool
    """Whether the head's output is a logit, which a sigmoid may then follow."""

    def __post_init__(self) -> None:
        self.layers = dict(self.module.named_modules())
        self._keywords = set(inspect.signature(self.module.forward).parameters)
        self._may_overwrite = True

    def run(self, inputs: Inputs, taps: dict[str, Tap] | None = None) -> tuple[Tensor, Tensor]:
        """The head's (N, m) input and (N, outputs) output, in eval mode."""
        seen: list[tuple[Tensor, Tensor, Tensor]] = []

        def keep(hidden: Tensor, output: Tensor) -> None:
            seen.append((hidden, output.clone() if careful else output, output))

        # A module gets copies until it has shown that it overwrites neither its input nor the head's output.
        # Autograd always does: it refuses tensors that were made in inference mode.
        careful = self._may_overwrite or torch.is_grad_enabled()
        given = map_inputs(torch.clone, inputs) if careful else inputs
        result = self._call(given, {**(taps or {}), self.head: keep})
        rows = count_rows(inputs)
        if len(seen) != 1 or seen[0][1].numel() != rows * self.layers[self.head].out_features:
            raise BanditError(
                f"The head {self.head!r} must run once, on one row per candidate. For {rows} rows its "
                f"outputs had the shapes {[tuple(output.shape) for _, output, _ in seen]}."
            )
        hidden, output, passed_on = seen[0]
        if type(output) is Tensor:  # an export traces with stand-ins that have no values
            if careful or result is not output:
                self._check_ending(output, result)
            if careful and not (taps or torch.is_inference_mode_enabled()):
                exposed = [passed_on, *(given.values() if isinstance(given, dict) else [given])]
                self._may_overwrite = any(tensor._version for tensor in exposed)
        return (hidden, output) if output.dim() == 2 else (hidden.reshape(rows, -1), output.reshape(rows, -1))

    def _call(self, inputs: Inputs, taps: dict[str, Tap]) -> object:
        caller = threading.get_ident()

        def hook(tap: Tap, layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
            # The model's owner may be running it on another thread.
            return tap(given[0], output) if threading.get_ident() == caller else None

        # The public ways to hook a layer and to set its mode would add a twentieth to a forward pass.
        key, training = id(taps), [layer for layer in self.layers.values() if layer.training]
        for name, tap in taps.items():
            self.layers[name]._forward_hooks[key] = partial(hook, tap)
        try:
            for layer in training:
                vars(layer)["training"] = False
            if isinstance(inputs, dict) and inputs.keys() <= self._keywords:
                return self.module(**inputs)
            return self.module(inputs)
        except (RuntimeError, LookupError, TypeError) as error:
            raise BanditError(f"The model failed on its input: {type(error).__name__}: {error}") from error
        finally:
            for layer in training:
                vars(layer)["training"] = True
            for name in taps:
                del self.layers[name]._forward_hooks[key]

    def _check_ending(self, output: Tensor, result: object) -> None:
        """Were anything but a sigmoid to follow the head, its ranking would not be the model's."""
        if isinstance(result, dict | tuple | list):
            results = list(result.values() if isinstance(result, dict) else result)
        else:
            results = [result]
        alike = [
            value.view_as(output) for value in results if isinstance(value, Tensor) and value.numel() == output.numel()
        ]
        if any(value.equal(output) for value in alike):
            return
        chances = output.sigmoid()
        if any(value.equal(chances) or value.to(chances).allclose(chances, atol=1e-6) for value in alike):
            if not self.logistic:
                raise BanditError("The model ends in a sigmoid, so it needs the logistic loss.")
        elif output.isfinite().all():
            raise BanditError(
                f"The model must return the output of its head {self.head!r}, or the sigmoid of it. "
                "Wrap the part of the model that does, or name another head."
            )
