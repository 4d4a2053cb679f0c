"""`torch.optim.Optimizer`, for state that has a seed axis and that others hold views of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_bandits.core.state import restore


class SeedOptimizer(torch.optim.Optimizer):
    """It has one group, whose options are the keywords, and gets its parameters later, from `begin`."""

    def __init__(self, lr: float = 0.0, **options: Any) -> None:
        super().__init__([{"params": []}], {"lr": lr, **options})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        # The inherited one imports torch's compiler, which would add seconds to wrapping a model.
        self.param_groups.append(self.defaults | param_group)

    def begin(self, parameters: Sequence[Tensor], **state: Sequence[Tensor]) -> None:
        """Start afresh on the parameters."""
        self.param_groups[:] = [self.defaults | {"params": list(parameters)}]
        self.state.clear()
        self.keep(**state)

    def keep(self, **state: Sequence[Tensor]) -> None:
        """Put a tensor for each parameter into `state`, under each name."""
        for name, tensors in state.items():
            for parameter, tensor in zip(self.param_groups[0]["params"], tensors, strict=False):
                self.state[parameter][name] = tensor

    def kept(self, name: str) -> list[Tensor]:
        """The inverse of `keep`."""
        return [own[name] for own in self.state.values() if name in own]

    @property
    def start(self) -> list[Tensor]:
        """The paper's w_1."""
        return self.kept("start")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike torch's, this writes into the tensors that there are, and keeps their dtypes."""
        if "param_groups" not in state_dict:
            self.load_seed_state(state_dict)
            return
        group, (saved,) = self.param_groups[0], state_dict["param_groups"]
        group.update(saved, params=group["params"])
        for position, values in state_dict["state"].items():
            parameter = group["params"][position]
            own = self.state[parameter]
            for name, value in values.items():
                if isinstance(own.get(name), Tensor):
                    restore([own[name]], [value])
                else:
                    own[name] = value.to(parameter.device, copy=True) if isinstance(value, Tensor) else value

    def seed_state(self) -> dict[str, Any]:
        """The state as a run's checkpoint lays it out."""
        return self.state_dict()

    def load_seed_state(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # torch would copy only its own three attributes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
