"""The LightningModule: it gets each batch's feedback and refits the network towards w_1."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor

from lightning_bandits.algorithm import Algorithm
from lightning_bandits.assembly import build_agent, build_network
from lightning_bandits.batch_loop import adapt_loop
from lightning_bandits.core.agent import played_examples
from lightning_bandits.core.history import History
from lightning_bandits.core.state import join_seeds, take_seeds
from lightning_bandits.core.team import ALONE, Team
from lightning_bandits.datamodules.base import BanditDataModule, Batch
from lightning_bandits.distributed import gather, seed_share
from lightning_bandits.errors import BanditError
from lightning_bandits.evaluation.metrics import CumulativeRegret, CumulativeReward
from lightning_bandits.evaluation.results import Results


@dataclass(frozen=True)
class Stretch:
    """The rounds since the previous `collect`, for every seed of the run."""

    columns: dict[str, Tensor]
    std: Tensor | None
    loss: Tensor | None


class BanditModule(LightningModule):
    """With several devices, each plays its share of the `seeds`, or all of them share one `learner`."""

    def __init__(
        self,
        algorithm: Algorithm,
        seeds: Sequence[int] = (0,),
        dtype: torch.dtype = torch.float32,
        share: Literal["seeds", "learner"] = "seeds",
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.algorithm, self.seeds, self.number_type, self.share = algorithm, list(seeds), dtype, share
        self.regret, self.reward = CumulativeRegret(len(seeds)), CumulativeReward(len(seeds))
        self.results = Results(seeds)
        self.latest = Stretch({}, None, None)
        self.resume_from: dict[str, Any] | None = None
        """A state from `gather_state`, to go on from."""
        self._rows: list[tuple[dict[str, Tensor], Tensor | None]] = []
        self._earlier_seconds, self._started = 0.0, time.perf_counter()

    @property
    def data(self) -> BanditDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, BanditDataModule):
            raise BanditError("BanditModule needs a BanditDataModule: trainer.fit(module, datamodule=...).")
        return data

    @property
    def played(self) -> int:
        return self.agent.rounds_seen

    @property
    def seconds(self) -> float:
        return self._earlier_seconds + time.perf_counter() - self._started

    def configure_callbacks(self) -> list[Callback]:
        from lightning_bandits.callbacks.posterior import PosteriorCallback

        present = any(isinstance(callback, PosteriorCallback) for callback in self.trainer.callbacks)  # type: ignore[attr-defined]
        return [] if present else [PosteriorCallback()]

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        return []  # the agent's refit holds the optimiser, so that it also works without Lightning

    def setup(self, stage: str) -> None:
        trainer, self._started = self.trainer, time.perf_counter()
        if trainer.max_epochs != 1:
            raise BanditError("A run goes through its rounds once: build the Trainer with max_epochs=1.")
        adapt_loop(trainer)
        team = Team(trainer.global_rank, trainer.world_size) if self.share == "learner" else ALONE
        own = slice(None) if self.share == "learner" else seed_share(len(self.seeds), trainer)
        seeds, device = self.seeds[own], trainer.strategy.root_device
        self.stream = self.data.open(seeds, device, self.number_type)
        environment = self.stream.environment
        self.results.unit_rewards = environment.problem.unit_rewards
        network = build_network(self.algorithm, environment.problem, seeds, device, self.number_type)
        history = History(environment.window or self.algorithm.refit.window, environment.window or self.stream.stop)
        self.agent = build_agent(self.algorithm, network, seeds, history, team)
        if self.resume_from is not None:
            state, self.resume_from = self.resume_from, None
            self.agent.load_state_dict(take_seeds(state["agent"], own))
            self._record(state["results"])
            self.stream.start, self._earlier_seconds = self.played, state["seconds"]
        elif (initial := environment.initial_examples()) is not None:
            self.agent.fit(initial)
            self.agent.update_posterior(initial)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        assert batch.selection is not None
        environment, action = self.stream.environment, batch.selection.action
        feedback = environment.respond(batch.start, batch.stop, action)
        batch.examples = played_examples(batch.rounds, action, feedback)
        self.agent.fit(batch.examples)
        self._rows.append((environment.tally(batch.start, batch.stop, action, feedback), batch.selection.std))

    def on_train_end(self) -> None:
        self.collect()

    def collect(self) -> None:
        """Bring the results and the metrics up to date. It waits for the device, and for the other ranks."""
        if not self._rows:
            return
        self.agent.check()
        rows, deviations = zip(*self._rows, strict=True)
        self._rows = []
        own = {
            "columns": {name: torch.cat([row[name] for row in rows], 1) for name in rows[0]},
            "std": None if deviations[0] is None else torch.cat(deviations, 1).mean(1),
            "loss": self.agent.refit and self.agent.refit.latest_loss(),
        }
        self.latest = Stretch(**self._all_seeds(own))
        self._record(self.latest.columns)

    def gather_state(self) -> dict[str, Any]:
        """The whole run, however its seeds are spread. Every rank must call it; rank 0 gets it all."""
        self.collect()
        agent = self.agent.state_dict()
        if self.share == "seeds" and self.trainer.world_size > 1:
            agent = join_seeds(gather(take_seeds(agent, slice(None)), self.trainer, everyone=False))
        return {"agent": agent, "results": self.results.columns, "seconds": self.seconds}

    def _all_seeds(self, own: dict[str, Any]) -> dict[str, Any]:
        own = take_seeds(own, slice(None))
        return own if self.share == "learner" else join_seeds(gather(own, self.trainer))

    def _record(self, columns: dict[str, Tensor]) -> None:
        self.results.append(columns)
        self.reward.update(columns["reward"])
        if "regret" in columns:
            self.regret.update(columns["regret"])
