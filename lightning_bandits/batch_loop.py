"""The two changes that a run makes to Lightning's loop over batches.

Both reach into private names, which is why pyproject.toml holds Lightning to one minor version.
"""

from itertools import islice
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.utilities.exceptions import SIGTERMException


def adapt_loop(trainer: Trainer) -> None:
    loop: Any = trainer.fit_loop.epoch_loop
    # Lightning shares a SIGTERM flag before every batch, which would stall each round on the device and on
    # the slowest rank. The checkpoint callback shares it at intervals.
    loop._broadcast_sigterm_tensor = lambda: None
    # Lightning's bookkeeping for a batch costs as much as a round. It serves `self.log`, profilers and hooks
    # that this package does not use, so it is skipped unless someone else's code takes part.
    parts = trainer.lightning_module, trainer.datamodule, *trainer.callbacks  # type: ignore[attr-defined]
    ours = all(type(part).__module__.startswith("lightning_bandits.") for part in parts)
    if ours and isinstance(trainer.profiler, PassThroughProfiler):  # type: ignore[attr-defined]
        loop.advance = lambda fetcher: _call_hooks_directly(trainer)


def _call_hooks_directly(trainer: Trainer) -> None:
    module, callbacks = trainer.lightning_module, trainer.callbacks  # type: ignore[attr-defined]
    for index, batch in enumerate(islice(trainer.train_dataloader, int(trainer.num_training_batches))):  # type: ignore[arg-type]
        for callback in callbacks:
            callback.on_train_batch_start(trainer, module, batch, index)
        outputs = module.training_step(batch, index)
        for callback in callbacks:
            callback.on_train_batch_end(trainer, module, outputs, batch, index)
        if trainer.received_sigterm:
            raise SIGTERMException
        if trainer.should_stop:
            break
    raise StopIteration  # how `advance` says that the epoch is over
