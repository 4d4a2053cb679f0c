"""A callback for someone's own Trainer, which leaves a PlugTS that knows their training data."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities import CombinedLoader

from lightning_bandits.core.team import Team
from lightning_bandits.errors import BanditError
from lightning_bandits.serving.plugts import PlugTS


def _first_part(batch: Any) -> Any:
    return batch[0] if isinstance(batch, tuple | list) else batch


def _without_refits(module: LightningModule) -> PlugTS:
    return PlugTS(module, refit=False)


class PrecisionBuilder(Callback):
    """When training ends, sums Z over one epoch of its batches and saves the agent to `path`.

    `wrap` makes the agent from the LightningModule, and `inputs` picks the model's input out of a batch.
    Summing during training would count a row once per epoch, and at weights that are long out of date.
    """

    def __init__(
        self,
        path: str | Path,
        wrap: Callable[[Any], PlugTS] = _without_refits,
        inputs: Callable[[Any], Any] = _first_part,
    ) -> None:
        self.path, self.wrap, self.inputs = Path(path), wrap, inputs

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Refuse now what would otherwise fail only after all the training."""
        strategy = trainer.strategy
        if not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or isinstance(strategy, DeepSpeedStrategy):
            raise BanditError(f"PrecisionBuilder works on one device or with DDP, not {type(strategy).__name__}.")
        if any(isinstance(loader, Iterator) for loader in CombinedLoader(trainer.train_dataloader).flattened):
            raise BanditError("PrecisionBuilder reads the training batches again, so it needs a DataLoader.")

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.fit_loop.total_batch_idx == 0:  # a wrong head or input should not wait for the end either
            self.wrap(module).posterior(self.inputs(batch))

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        agent, team = self.wrap(module), Team(trainer.global_rank, trainer.world_size)
        learner, strategy = agent._learner, trainer.strategy
        # An endless stream has no epoch, so the number of batches that were trained on is the other bound.
        count = min(trainer.num_training_batches, trainer.fit_loop.epoch_loop.batch_progress.total.ready)
        # Starting a loader draws from the global generator, which the caller's later work may rely on.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            for batch, *_ in islice(CombinedLoader(trainer.train_dataloader, "max_size_cycle"), int(count)):
                batch = module._on_before_batch_transfer(strategy.precision_plugin.convert_input(batch))
                learner.take_in(learner.layout.read(self.inputs(strategy.batch_to_device(batch)))[0], team=team)
        if trainer.is_global_zero:
            agent.save(self.path)
        strategy.barrier()
