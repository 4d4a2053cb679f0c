"""The engine's agent around one user's model, fed plain rows of candidates."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_bandits.core.agent import Agent
from lightning_bandits.core.features import choose_layers
from lightning_bandits.core.history import History
from lightning_bandits.core.networks.probe import Inputs, Probe, count_rows, find_head, map_inputs
from lightning_bandits.core.networks.wrapped import ModuleNetwork
from lightning_bandits.core.precision import FullPrecision, Precision, ScalarPrecision, make_precision
from lightning_bandits.core.team import ALONE, Team
from lightning_bandits.core.types import Examples, Rounds
from lightning_bandits.errors import BanditError
from lightning_bandits.explorers import Explorer, PosteriorExplorer
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.refit import ServingRefit
from lightning_bandits.serving.requests import Layout, all_finite, as_array

_ROWS_AT_ONCE = 4096
_REBUILDS_PER_WINDOW = 10


class Learner:
    """Z is laid out when the first candidates are accepted: only they show how the model uses its layers."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        if not isinstance(model, nn.Module):
            raise BanditError(f"The model must be a torch.nn.Module, but is a {type(model).__name__}.")
        # Compiled code would skip the hooks. The original has the same parameters.
        self.model, self.options = getattr(model, "_orig_mod", model), options
        probe = Probe(self.model, find_head(self.model, options.head, 1), options.loss == "logistic")
        self.network = ModuleNetwork([probe])
        choose_layers(self.network.layer_names, options.layers)
        refit = ServingRefit(self.network, options) if options.refit else None
        history = History(options.window or options.max_history)
        self.agent = Agent(self.network, Explorer(), refit, history, [options.seed], discount=options.discount)
        self.example: Inputs | None = None
        """One row of the first candidates."""
        self.layout = Layout(self.agent.device, self.network.head.weight.dtype)
        self._has_bias = self.network.head.bias is not None
        self._since_rebuild = 0

    def explorer(self, inputs: Inputs) -> PosteriorExplorer:
        """The agent's explorer or, until `accept` has given it one, one that holds the prior."""
        if isinstance(explorer := self.agent.explorer, PosteriorExplorer):
            return explorer
        options, network = self.options, self.network
        network.trace(one_round(inputs))
        layers = choose_layers(network.layer_names, options.layers)
        shapes = network.feature_shapes(layers)
        precision = make_precision(options.precision, shapes, options.lam, 1, self.agent.device)
        return PosteriorExplorer(layers, precision, options.nu)

    def accept(self, inputs: Inputs) -> None:
        if self.example is None:
            self.agent.explorer = self.explorer(inputs)
            self.example = map_inputs(lambda values: values[:1].clone(), inputs)
            self.layout = self.layout.like(inputs)

    def posterior(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """The (K,) means and deviations, all finite."""
        explorer = self.explorer(inputs)
        if self.options.layers == 1 and type(explorer.precision) in (ScalarPrecision, FullPrecision):
            hidden, output = self.network.probes[0].run(inputs)
            mean, std = (
                as_array(output)[:, 0],
                np.sqrt(self._variance(explorer.precision, hidden) * explorer.nu),
            )
        else:
            mean, std = (as_array(part)[0, 0] for part in explorer.posterior(self.network, one_round(inputs)))
        if not all_finite(mean + std):
            raise BanditError(
                f"The model's score for candidate {np.isfinite(mean + std).argmin()} is NaN or infinite. "
                "Its features are too large, or the model's weights are damaged."
            )
        return mean, std

    def learn(self, rows: Inputs, rewards: list[float]) -> None:
        """The algorithm's round: refit if that is due, then update Z at the new weights."""
        examples = self._examples(rows, rewards)
        step = self.options.refit_every if self.options.discount == 1 else 1
        for start in range(0, len(rewards), step):
            group = examples[start : start + step]
            self.agent.fit(group)
            self.agent.update_posterior(group)
            self._slide(len(group))

    def take_in(self, inputs: Inputs, rewards: list[float] | None = None, team: Team = ALONE) -> None:
        """Add past rows to Z and, if their rewards are known, to the history. No weight changes."""
        count = count_rows(inputs)
        examples = self._examples(inputs, rewards or [0.0] * count)
        # Every member of a team must make the same number of updates.
        step = _ROWS_AT_ONCE if team.size == 1 else count
        parts = [slice(start, start + step) for start in range(0, count, step)]
        for part in parts:
            self.posterior(_rows(inputs, part))  # refuses what would put a NaN into Z
        self.accept(inputs)
        for part in parts:
            self.agent.explorer.update(self.network, examples[part], team)
        if rewards is not None:
            self.agent.history.append(examples)
            self._slide(count)

    def rebuild(self) -> None:
        self.agent.rebuild_posterior()
        self._since_rebuild = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "names": list(self.model.state_dict()),
            "example": self.example,
            "agent": self.agent.state_dict(),
            "since_rebuild": self._since_rebuild,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if unmatched := set(state["names"]) ^ set(self.model.state_dict()):
            raise BanditError(f"The saved model is not this one: only one has {', '.join(sorted(unmatched))}.")
        if state["example"] is not None:
            self.accept(self.layout.read(state["example"])[0])
        self.agent.load_state_dict(state["agent"])
        self._since_rebuild = state["since_rebuild"]

    def _variance(self, precision: Precision, hidden: Tensor) -> np.ndarray:
        """`Precision.variance` for the head alone. Building phi would be much of the cost of exploring."""
        if isinstance(precision, ScalarPrecision):
            return (_squared_lengths(hidden) + self._has_bias) / precision.value.item()
        assert isinstance(precision, FullPrecision)
        root = precision.root[0, 0].to(torch.promote_types(hidden.dtype, torch.float32))
        weight, bias = (root[:, :-1], root[:, -1]) if self._has_bias else (root, None)
        return _squared_lengths(nn.functional.linear(hidden.to(root.dtype), weight, bias))

    def _examples(self, inputs: Inputs, rewards: list[float]) -> Examples:
        reward = torch.tensor([rewards], device=self.agent.device)
        return Examples(Rounds(candidates=map_inputs(lambda values: values[None, :, None], inputs)), reward)

    def _slide(self, count: int) -> None:
        """Old rows leave Z by a rebuild: they went in at earlier weights, so they cannot be subtracted."""
        self._since_rebuild += count
        window = self.options.window
        if len(self.agent.history) == window and self._since_rebuild * _REBUILDS_PER_WINDOW >= window:
            self.rebuild()


def one_round(inputs: Inputs) -> Rounds:
    return Rounds(candidates=map_inputs(lambda values: values[None, None], inputs))


@np.errstate(over="ignore")  # the caller refuses an infinite result, and says why
def _squared_lengths(rows: Tensor) -> np.ndarray:
    values = as_array(rows)
    return np.vecdot(values, values)


def _rows(inputs: Inputs, part: slice) -> Inputs:
    return map_inputs(lambda values: values[part], inputs)
