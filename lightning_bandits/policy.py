"""The policy that a run leaves behind. It loads without Lightning, and without running code."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_bandits import storage
from lightning_bandits.agent import Agent
from lightning_bandits.algorithm import Algorithm
from lightning_bandits.assembly import build_agent, build_network
from lightning_bandits.errors import BanditError
from lightning_bandits.problem import Problem
from lightning_bandits.state import take_seeds
from lightning_bandits.types import Rounds

if TYPE_CHECKING:
    import pandas as pd

    from lightning_bandits.logs.events import Events
    from lightning_bandits.logs.log import ClickLog

_EVENTS_AT_ONCE = 2048


def save_policy(
    path: Path, agent: Agent, algorithm: Algorithm, problem: Problem, inputs: dict[str, Any]
) -> None:
    """Keep what the first seed chooses with. `inputs` says how raw data becomes rounds."""
    learned = {"network": agent.acting.tensors(), "explorer": agent.explorer.state_dict()}
    content = {
        "algorithm": algorithm.model_dump(mode="json", include=set(Algorithm.model_fields)),
        "problem": vars(problem),
        "inputs": inputs,
        "seed": agent.seeds[0],
        "learned": take_seeds(learned, slice(1)),
    }
    storage.save(path, "policy", content)


def load_policy(path: str | Path, allow_class_paths: bool = False) -> "Policy":
    """Open a run's `policy.pt`. Classes of your own that it names are imported only if you allow that."""
    saved = storage.load(Path(path), "policy")
    algorithm = Algorithm.read(saved["algorithm"])
    if (own := algorithm.network.class_path or algorithm.explorer.class_path) and not allow_class_paths:
        raise BanditError(
            f"{path} needs the class {own}, and importing it runs code. If you trust it, pass "
            "allow_class_paths=True, or --allow_class_paths on the command line."
        )
    return Policy(algorithm, Problem(**saved["problem"]), saved["inputs"], saved["seed"], saved["learned"])


@dataclass
class Policy:
    """A trained network and its explorer, with the preprocessing that they were trained on."""

    algorithm: Algorithm
    problem: Problem
    inputs: dict[str, Any]
    seed: int
    learned: dict[str, Any]

    def __post_init__(self) -> None:
        self.arms: list[str] = self.inputs.get("arms") or [str(arm) for arm in range(self.problem.arms)]
        """A table's classes, or a log's items."""
        self.agent = self._build(self.problem)
        self._dtype = self.learned["network"][0].dtype
        self._latest_log: tuple[str, Agent, np.ndarray] | None = None

    def rounds(self, frame: "pd.DataFrame") -> Rounds:
        """Raw rows of a table like the one that was played."""
        if "encoder" not in self.inputs:
            raise BanditError(
                "This policy was not trained on a labelled table, so it cannot read table rows."
            )
        from lightning_bandits.tables.encoder import Encoder

        rows = Encoder.from_state(self.inputs["encoder"]).transform(frame)
        return Rounds(torch.from_numpy(rows).to(self._dtype).unsqueeze(0))

    def probabilities(self, frame: "pd.DataFrame") -> Tensor:
        """(rows, arms): how likely the policy is to choose each of `arms`."""
        return self.agent.probabilities(self.rounds(frame))[0]

    def probabilities_on(self, log: "ClickLog", events: "Events") -> np.ndarray:
        """(events, candidates) on any log with the same columns. Items and levels are matched by name."""
        if "scaling" not in self.inputs:
            raise BanditError(
                "This policy was not trained on a click log. Train one with replay/plugts.yaml."
            )
        from lightning_bandits.logs.scaling import Columns, LogScaling

        scaling = LogScaling(**{side: Columns(**columns) for side, columns in self.inputs["scaling"].items()})
        if self._latest_log is None or self._latest_log[0] != log.fingerprint:
            self._latest_log = log.fingerprint, *self._with_items(log.items, scaling.item_features(log))
        _, agent, numbers = self._latest_log
        candidates = events.candidates
        rounds = Rounds(
            torch.from_numpy(scaling.context(log.context_names, events.context)).to(self._dtype),
            arms=torch.from_numpy(numbers[candidates]),
            mask=torch.from_numpy(candidates >= 0),
        ).map(lambda values: values.unsqueeze(0))
        starts = range(0, len(events), _EVENTS_AT_ONCE)
        return torch.cat([agent.probabilities(rounds[at : at + _EVENTS_AT_ONCE])[0] for at in starts]).numpy()

    def _with_items(self, items: list[str], features: np.ndarray) -> tuple[Agent, np.ndarray]:
        """An agent whose catalogue also has the given items, and their numbers in it."""
        numbers = {item: number for number, item in enumerate(self.arms)}
        new = [position for position, item in enumerate(items) if item not in numbers]
        numbers |= {items[position]: len(self.arms) + count for count, position in enumerate(new)}
        assert self.problem.item_features is not None
        catalogue = torch.cat([self.problem.item_features, torch.from_numpy(features[new])])
        agent = self._build(replace(self.problem, item_features=catalogue))
        return agent, np.array([numbers[item] for item in items])

    def _build(self, problem: Problem) -> Agent:
        frozen = self.algorithm.model_copy(
            update={"refit": self.algorithm.refit.model_copy(update={"solver": "off"})}
        )
        network = build_network(frozen, problem, [self.seed], "cpu", self.learned["network"][0].dtype)
        agent = build_agent(frozen, network, [self.seed])
        _overlay(network.tensors(), self.learned["network"])
        agent.explorer.load_state_dict(_overlay(agent.explorer.state_dict(), self.learned["explorer"]))
        return agent


def _overlay(fresh: Any, saved: Any) -> Any:
    """Write saved state over fresh state. Rows for items that are new keep their starting values."""
    if isinstance(fresh, dict):
        return {key: _overlay(value, saved[key]) for key, value in fresh.items()}
    if isinstance(fresh, list):
        return [_overlay(*pair) for pair in zip(fresh, saved, strict=True)]
    if not isinstance(fresh, Tensor):
        return saved
    fresh[tuple(slice(size) for size in saved.shape)] = saved
    return fresh
