"""Progress in rounds, for the terminal."""

import sys
from typing import Any

from pytorch_lightning import Callback, Trainer
from tqdm import tqdm

from lightning_bandits.config.lightning_packages import OneLightning
from lightning_bandits.datamodules.base import Batch
from lightning_bandits.module import BanditModule


class Reporter(OneLightning, Callback):
    """Counts the module's reports in rounds, not steps, and moves a progress bar at each.

    Args:
        every: Rounds between two reports. None keeps the Trainer's `log_every_n_steps`.
        progress_bar: Whether to show the bar.
    """

    def __init__(self, every: int | None = 100, progress_bar: bool = True) -> None:
        self.every, self.progress_bar = every, progress_bar

    def on_train_start(self, trainer: Trainer, module: BanditModule) -> None:  # type: ignore[override]
        module.reports.every, self._shown = self.every, module.played
        self._bar = tqdm(
            total=module.stream.stop,
            initial=module.played,
            unit=" rounds",
            disable=not (self.progress_bar and trainer.is_global_zero),
            mininterval=0.2 if sys.stderr.isatty() else 30,
            dynamic_ncols=True,
        )

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: BanditModule, outputs: Any, batch: Batch, index: int
    ) -> None:
        if module.reports.played > self._shown:
            self._show(module)

    def on_train_end(self, trainer: Trainer, module: BanditModule) -> None:  # type: ignore[override]
        self._show(module)
        self._bar.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def _show(self, module: BanditModule) -> None:
        for name, value in module.reports.headline.items():
            self._bar.set_postfix_str(f"{name} {value:,.1f}", refresh=False)
        self._bar.update(module.reports.played - self._shown)
        self._shown = module.reports.played
