"""The callback that tells loggers, other callbacks and the terminal how a run stands."""

import sys
import time
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from tqdm import tqdm

from lightning_bandits.callbacks.checkpointing import Checkpointer
from lightning_bandits.callbacks.posterior import PosteriorCallback
from lightning_bandits.core.choice import share_best
from lightning_bandits.datamodules.base import Batch
from lightning_bandits.errors import BanditError
from lightning_bandits.lightning_internals import callbacks_of, steps_between_saves

_BATCHES_PER_GREEDY_CHECK = 25  # A check takes about as long as a whole round.
_ROUNDS_PER_GREEDY_CHECK = 256


class Reporter(Callback):
    """Reports the metrics at intervals and at the end, and shows the progress in rounds.

    A report goes to the Trainer's loggers and to `callback_metrics`. To a Trainer that has none, a
    `BanditModule` adds a Reporter that follows `log_every_n_steps` and shows no bar.

    Args:
        every: Rounds between two reports. None follows the Trainer's `log_every_n_steps`.
        progress_bar: Whether to show a bar.
    """

    _last_metrics: dict[str, float]
    _last_report_round: int
    _last_report_time: float

    def __init__(self, every: int | None = 100, progress_bar: bool = True) -> None:
        self.every = every
        self.progress_bar = progress_bar
        self._bar: tqdm | None = None

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.enable_autolog_hparams:
            for logger in trainer.loggers:
                logger.log_hyperparams(module.logged_settings())

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        callbacks = callbacks_of(trainer)
        self._early_stoppers = [found for found in callbacks if isinstance(found, EarlyStopping)]
        # A checkpoint that is ranked by a metric must see its value at that very step.
        self._monitored_steps = [
            steps_between_saves(found)
            for found in callbacks
            if isinstance(found, ModelCheckpoint) and found.monitor
        ]
        # Once `self.log` has a value, Lightning goes through it again at every batch. That adds a
        # quarter to a round's time, so until the end it is left out if no callback could read it.
        own_kinds = (PosteriorCallback, Reporter, Checkpointer)
        self._has_readers = any(type(found) not in own_kinds for found in callbacks)

        # Ranks must have the same metrics to average them, though only the first may have loggers.
        self._is_watched = self._has_readers or bool(trainer.loggers) or trainer.world_size > 1
        self._arms = module.data.arm_names()

        self._start_interval(module)
        if self.progress_bar and trainer.is_global_zero:
            self._bar = tqdm(
                total=module.stream.stop,
                initial=module.played,
                unit=" rounds",
                mininterval=0.2 if sys.stderr.isatty() else 30,
                dynamic_ncols=True,
            )

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Batch, index: int) -> None:
        """Now and then, note whether the choices had the highest mean, by a forward pass."""
        is_first = batch.start == self._last_report_round
        if self._is_watched and (is_first or index % _BATCHES_PER_GREEDY_CHECK == 0):
            assert batch.selection is not None
            rounds = batch.rounds[:_ROUNDS_PER_GREEDY_CHECK]
            action = batch.selection.action[:, :_ROUNDS_PER_GREEDY_CHECK, None]
            best = share_best(module.reward_model.ema_network(rounds), rounds.mask)
            self._non_greedy.append(best.gather(2, action) == 0)

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Batch, index: int
    ) -> None:
        if self._is_report_due(trainer, batch):
            metrics = self._report(trainer, module)
            if self._has_readers:
                _share_with_callbacks(module, metrics)
            # After the last batch, Lightning asks them itself.
            if batch.stop < module.stream.stop:
                self._ask_early_stoppers(trainer, module)
        elif any(_is_multiple(trainer.global_step, steps) for steps in self._monitored_steps):
            _share_with_callbacks(module, self._measure(module))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if module.played > self._last_report_round:
            self._report(trainer, module)
        if self._last_metrics:
            # Every rank has the same values, but Lightning warns unless it may average them.
            _share_with_callbacks(module, self._last_metrics, sync_dist=True)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._close_bar()

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        self._close_bar()

    def _is_report_due(self, trainer: Any, batch: Batch) -> bool:
        if self.every:
            return batch.crosses(self.every)
        return _is_multiple(trainer.global_step, trainer.log_every_n_steps)

    def _measure(self, module: Any) -> dict[str, float]:
        """Return the metrics, with the `recent` ones over the rounds since the last report."""
        module.collect()
        metrics = {"round": module.played, **module.results.metrics(self._arms)}
        if self._non_greedy:
            metrics["explorer/non_greedy"] = float(torch.cat(self._non_greedy, 1).float().mean())
        for name, value in module.agent.posterior.explorer.metrics().items():
            metrics[f"explorer/{name}"] = float(torch.as_tensor(value).double().mean())
        rounds = module.played - self._last_report_round
        seconds = time.perf_counter() - self._last_report_time
        metrics["speed/rounds_per_second"] = rounds / seconds
        return metrics

    def _report(self, trainer: Trainer, module: Any) -> dict[str, float]:
        metrics = self._measure(module)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=module.played)
        if self._bar is not None:
            name, value = _headline(module, metrics)
            self._bar.set_postfix_str(f"{name} {value:,.1f}", refresh=False)
            self._bar.update(module.played - self._last_report_round)
        self._start_interval(module)
        self._last_metrics = metrics
        return metrics

    def _start_interval(self, module: Any) -> None:
        module.results.start_interval()
        self._non_greedy: list[torch.Tensor] = []
        self._last_metrics = {}
        self._last_report_round = module.played
        self._last_report_time = time.perf_counter()

    def _ask_early_stoppers(self, trainer: Trainer, module: Any) -> None:
        """They check when an epoch or a validation ends. A run has neither, so a report serves."""
        for stopper in self._early_stoppers:
            if stopper.strict and stopper.monitor not in trainer.callback_metrics:
                names = [name for name in self._last_metrics if not name.startswith("arm_share")]
                raise BanditError(
                    f"EarlyStopping monitors {stopper.monitor!r}, but the metrics are "
                    f"{', '.join(names)}."
                )
            stopper.on_train_epoch_end(trainer, module)
            stopper.on_validation_end(trainer, module)

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_multiple(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0


def _headline(module: Any, metrics: dict[str, float]) -> tuple[str, float]:
    """Return the one figure that a progress bar shows, with its name."""
    if "regret/mean" in metrics:
        return "regret", metrics["regret/mean"]
    return "clicks" if module.results.is_replay else "reward", metrics["reward/mean"]


def _share_with_callbacks(module: Any, metrics: dict[str, float], sync_dist: bool = False) -> None:
    """Put the metrics into the Trainer's `callback_metrics`, and the headline on its bar."""

    # On a GPU, Lightning would wait for the headline at every batch. But ranks average only there.
    device = module.device if sync_dist else "cpu"

    def exact(value: float) -> torch.Tensor:
        # Lightning would round a Python number to float32.
        return torch.tensor(value, dtype=torch.float64, device=device)

    options = {"logger": False, "batch_size": 1, "sync_dist": sync_dist}
    name, headline = _headline(module, metrics)
    with torch.device(device):  # Lightning adds tensors of its own, on the default device
        module.log_dict({key: exact(value) for key, value in metrics.items()}, **options)
        module.log(name, exact(headline), prog_bar=True, **options)
