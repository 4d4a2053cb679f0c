"""One run: from its settings to a folder of results."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_bandits.callbacks import Checkpointer, Reporter
from lightning_bandits.datamodules import BanditDataModule
from lightning_bandits.errors import BanditError
from lightning_bandits.experiments import resources, resuming
from lightning_bandits.experiments.data import load_data
from lightning_bandits.experiments.reports import run_folder
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.experiments.tracking import WandbRun, resolve_mode
from lightning_bandits.experiments.trainer import build_trainer, fit, trainer_options
from lightning_bandits.io.files import claim_folder
from lightning_bandits.io.text import for_terminal
from lightning_bandits.module import BanditModule
from lightning_bandits.training.checks import obstacle_to_one_learner

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    folder: Path
    summary: dict[str, Any]
    finished: bool
    signal: int | None
    """What stopped the run, or came too late to."""


def run(
    settings: RunSettings,
    data: BanditDataModule | None = None,
    folder: Path | None = None,
    final_checkpoint: bool = True,
) -> Outcome | None:
    """Play the run and write its folder. Ranks above 0 return nothing.

    `data` is used in place of loading it again, and `folder` as it is, without claiming a new one.
    """
    options = trainer_options(settings.trainer)
    trainer = build_trainer(options)
    if not trainer.is_global_zero:
        logging.getLogger("lightning_bandits").setLevel(logging.ERROR)
    data = data or load_data(settings)
    module = prepare(settings, data, trainer)
    if settings.ckpt_path is not None:
        module.resume_from = resuming.load_checkpoint(settings.ckpt_path, settings, data)
    tracker = None
    if trainer.is_global_zero:
        mode = resolve_mode(settings.wandb.mode)
        folder = folder or _choose_folder(settings, data)
        module.config = config = run_folder.write_config(folder, settings)
        if mode != "disabled":
            tracker = WandbRun(settings.wandb, mode, folder, config | {"dataset": data.name})
            trainer.loggers = [*trainer.loggers, tracker]
    checkpointer = Checkpointer(
        (folder or Path()) / run_folder.CHECKPOINT,
        resuming.identity(settings, data),
        settings.checkpoint_every,
        settings.checkpoint_seconds,
        final_checkpoint,
    )
    every = None if "log_every_n_steps" in options else settings.log_every
    trainer.log_every_n_steps = options.get("log_every_n_steps", max(1, settings.log_every // data.delay))  # type: ignore[attr-defined]
    has_bar = options.get("enable_progress_bar") is not False and trainer.progress_bar_callback is None
    callbacks = [*trainer.callbacks, Reporter(every, has_bar)]  # type: ignore[attr-defined]
    trainer.callbacks = callbacks + [checkpointer] * (options.get("enable_checkpointing") is not False)  # type: ignore[attr-defined]
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None and folder is not None:
            callback.dirpath = folder.resolve() / run_folder.CHECKPOINT.parent
    summary = None
    try:
        fit(trainer, module, data)
        if folder is None or not trainer.is_global_zero:
            return None
        if checkpointer.stopped_by:
            return Outcome(folder, {"rounds": module.played}, False, checkpointer.stopped_by)
        summary = run_folder.write_results(folder, settings, module)
        return Outcome(folder, summary, True, checkpointer.signal)
    finally:
        if tracker is not None:
            tracker.close(summary)


def prepare(settings: RunSettings, data: BanditDataModule, trainer: Trainer) -> BanditModule:
    """The run's module, once the run is known to be possible. It also sets the number of threads."""
    dtype = getattr(torch, settings.dtype)
    stream = data.open([settings.seed], torch.device("cpu"), dtype)
    share = _choose_share(settings, data, trainer.world_size)
    seeds = settings.seeds if share == "learner" else math.ceil(settings.seeds / trainer.world_size)
    available = resources.free_memory(trainer.strategy.root_device, trainer.num_devices)
    resources.check_memory(settings, stream, seeds, available)
    resources.use_threads(resources.choose_threads(settings, stream.environment.problem, seeds, trainer.num_devices))
    while data.notes:
        _log.info(for_terminal(data.notes.pop(0)))
    if data.rounds and stream.stop < data.rounds:
        _log.info(f"The data has {stream.stop:,} rounds, fewer than {data.rounds:,}, so it is played once.")
    return BanditModule(settings, settings.seed_list, dtype, share)


def _choose_share(settings: RunSettings, data: BanditDataModule, ranks: int) -> Literal["seeds", "learner"]:
    if ranks == 1:
        return "seeds"
    obstacle = obstacle_to_one_learner(settings, data.delay, ranks)
    is_replay = data.stream.environment.problem.is_replay
    if settings.share == "learner" or (settings.share == "auto" and is_replay and not obstacle):
        if obstacle:
            raise BanditError(f"--share learner is refused: {obstacle}. Use --share seeds.")
        return "learner"
    if settings.seeds < ranks:
        raise BanditError(
            f"{ranks} devices need at least {ranks} seeds to divide, but --seeds is {settings.seeds}. "
            "Raise it, or use fewer devices."
        )
    return "seeds"


def _choose_folder(settings: RunSettings, data: BanditDataModule) -> Path:
    """A new folder, unless the run goes on in the one that its checkpoint is in."""
    if settings.ckpt_path is not None:
        own = settings.ckpt_path.parent.parent
        unfinished = not (own / run_folder.SUMMARY).exists()
        wanted = unfinished if settings.output_dir is None else settings.output_dir.resolve() == own.resolve()
        if wanted and (own / run_folder.CONFIG).exists():
            if not unfinished:  # it is about to be: a folder with a summary counts as whole
                (own / run_folder.SUMMARY).replace(own / f"earlier-{run_folder.SUMMARY}")
            return own
    return claim_folder(settings.output_dir, f"{settings.algorithm}-{data.name}")
