"""The posterior's half of a round."""

from typing import TYPE_CHECKING, Any

from pytorch_lightning import Callback, Trainer

from lightning_bandits.datamodules.base import Batch

if TYPE_CHECKING:
    from lightning_bandits.module import BanditModule


class PosteriorCallback(Callback):
    """Draws the posterior samples before the module's step, and updates Z_t at the weights after it."""

    def on_train_batch_start(self, trainer: Trainer, module: "BanditModule", batch: Batch, index: int) -> None:  # type: ignore[override]
        batch.selection = module.agent.select(batch.rounds)

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: "BanditModule", outputs: Any, batch: Batch, index: int
    ) -> None:
        assert batch.examples is not None
        module.agent.update_posterior(batch.examples)
