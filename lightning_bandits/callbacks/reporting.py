"""Progress, for the terminal and for the Trainer's loggers."""

import math
import sys
import time
from typing import Any

from pytorch_lightning import Callback, Trainer
from tqdm import tqdm

from lightning_bandits.datamodules.base import Batch
from lightning_bandits.evaluation.results import spread
from lightning_bandits.module import BanditModule

_MOST_ARM_SHARES = 32


class Reporter(Callback):
    """Reports every so many rounds: `self.log` in each of them would cost more than the round."""

    def __init__(self, every: int = 100, progress_bar: bool = True) -> None:
        self.every, self.progress_bar = every, progress_bar

    def on_train_start(self, trainer: Trainer, module: BanditModule) -> None:  # type: ignore[override]
        self._previous = module.played, time.perf_counter()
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
        if batch.crosses(self.every):
            self._report(trainer, module)

    def on_train_end(self, trainer: Trainer, module: BanditModule) -> None:  # type: ignore[override]
        if module.played > self._previous[0]:
            self._report(trainer, module)
        self._bar.close()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def _report(self, trainer: Trainer, module: BanditModule) -> None:
        module.collect()
        (played, then), now = self._previous, time.perf_counter()
        self._previous = module.played, now
        if not trainer.is_global_zero:
            return
        metrics = _measure(module) | {"speed/rounds_per_second": (module.played - played) / (now - then)}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, step=module.played)
        headline = "regret" if "regret/mean" in metrics else "reward"
        label = "clicks" if module.results.is_replay else headline
        self._bar.set_postfix_str(f"{label} {metrics[f'{headline}/mean']:,.1f}", refresh=False)
        self._bar.update(module.played - played)


def _measure(module: BanditModule) -> dict[str, float]:
    latest, columns = module.latest, module.latest.columns
    metrics: dict[str, float] = {"round": module.played}
    for name, metric in (("regret", module.regret), ("reward", module.reward)):
        if name in columns:
            total = spread(metric.compute())
            mean, band = total["mean"], total["stderr"] or 0.0
            metrics |= {f"{name}/mean": mean, f"{name}/low": mean - band, f"{name}/high": mean + band}
    counted = float(columns["matched"].sum()) if "matched" in columns else columns["reward"].numel()
    if counted:
        metrics["reward/recent"] = float(columns["reward"].sum()) / counted
    for name, values in (("posterior/std", latest.std), ("refit/loss", latest.loss)):
        if values is not None and math.isfinite(value := float(values.mean())):
            metrics[name] = value
    if "action" in columns:
        arms = module.stream.environment.problem.arms
        shares = columns["action"].flatten().bincount(minlength=arms) / columns["action"].numel()
        metrics |= {f"arm_share/{arm}": share for arm, share in enumerate(shares[:_MOST_ARM_SHARES].tolist())}
    return metrics
