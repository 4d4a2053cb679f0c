"""Checkpoints by round, by time and on a signal."""

import signal
import threading
import time
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer

from lightning_bandits.datamodules.base import Batch
from lightning_bandits.distributed import gather
from lightning_bandits.io import storage
from lightning_bandits.module import BanditModule

_AGREE_EVERY = 100  # rounds between two looks at the other ranks' signals and at rank 0's clock


class Checkpointer(Callback):
    """Saves only at a batch's end, when the refit and Z_t agree on the round. It must be the last callback.

    Lightning's own checkpoints count optimiser steps, hold no random state and keep only rank 0's seeds.
    """

    def __init__(
        self,
        path: Path,
        identity: dict[str, Any],
        rounds: int | None,
        seconds: float | None,
        at_end: bool = True,
    ) -> None:
        """`identity` is what a run must have in common with this one to resume it."""
        self.path, self.identity, self.rounds, self.seconds = path, identity, rounds, seconds
        self.at_end = at_end
        self.stopped_by: int | None = None
        """The signal that ended the run early."""
        self.signal: int | None = None
        """The latest signal that this process got, even if the run ended by itself first."""
        self._handlers: dict[int, Any] = {}

    def on_train_start(self, trainer: Trainer, module: BanditModule) -> None:  # type: ignore[override]
        self._saved = module.played, time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: BanditModule, outputs: Any, batch: Batch, index: int
    ) -> None:
        due = self.rounds is not None and batch.crosses(self.rounds)
        if batch.crosses(_AGREE_EVERY) or trainer.world_size == 1:
            late = self.seconds is not None and time.monotonic() - self._saved[1] > self.seconds
            signals, lateness = zip(*gather((self.signal, late), trainer), strict=True)
            due |= lateness[0]
            if any(signals) and batch.stop < module.stream.stop:
                self.stopped_by, trainer.should_stop = next(filter(None, signals)), True
        if due:
            self.save(trainer, module)

    def on_train_end(self, trainer: Trainer, module: BanditModule) -> None:  # type: ignore[override]
        if module.played > self._saved[0] and (self.at_end or self.stopped_by):
            self.save(trainer, module)
        self._restore_handlers()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._restore_handlers()

    def save(self, trainer: Trainer, module: BanditModule) -> None:
        state = module.gather_state()
        if trainer.is_global_zero:
            callbacks = {callback.state_key: callback.state_dict() for callback in trainer.callbacks}  # type: ignore[attr-defined]
            callbacks = {key: state for key, state in callbacks.items() if state}
            storage.save(self.path, "checkpoint", state | {"identity": self.identity, "callbacks": callbacks})
        self._saved = module.played, time.monotonic()

    def _note(self, number: int, frame: object) -> None:
        if self.signal == number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.signal = number

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
