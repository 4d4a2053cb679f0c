"""One run: from its settings to a folder of results. `train` starts here, at `run`."""

import copy
import glob
import hashlib
import json
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

from lightning_bandits import migrations
from lightning_bandits.callbacks import Checkpointer, Reporter
from lightning_bandits.checkpoints import check_resumable
from lightning_bandits.datamodules import BanditDataModule
from lightning_bandits.distributed import Share
from lightning_bandits.experiments.data import load_data, name_dataset
from lightning_bandits.experiments.plan import Parts
from lightning_bandits.experiments.reports import run_folder
from lightning_bandits.experiments.resources import FinishedRuns, RunSize, free_memory, use_threads
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.experiments.tracking import WandbRun, resolve_mode
from lightning_bandits.experiments.trainer import (
    build_trainer,
    choose_accelerator,
    fit,
    is_first_rank,
    trainer_options,
)
from lightning_bandits.io import slurm, storage
from lightning_bandits.io.files import RUNS, claim_folder, remove_scratch, write_text
from lightning_bandits.lightning_internals import callbacks_of
from lightning_bandits.module import BanditModule
from lightning_bandits.trainer_rules import check_share, obstacle_to_one_learner

_log = logging.getLogger(__name__)
_finished_runs = FinishedRuns()


@dataclass(frozen=True)
class Outcome:
    """How a run ended.

    Args:
        folder: Where its files are.
        summary: Its `summary.json` or, if it is unfinished, only its `rounds`.
        finished: Whether its results were written.
        signal: What stopped the run, or came too late to.
    """

    folder: Path
    summary: dict[str, Any]
    finished: bool
    signal: int | None


def run(
    settings: RunSettings,
    data: BanditDataModule | None = None,
    folder: Path | None = None,
    final_checkpoint: bool = True,
    dataset: str | None = None,
    parts: Parts | None = None,
) -> Outcome | None:
    """Play a run and write its folder. Ranks above 0 return None.

    Args:
        settings: The run's settings.
        data: Its data, if that is loaded already.
        folder: Where to write, in place of a new folder.
        final_checkpoint: Whether a run that ends by itself is saved.
        dataset: A comparison's name for the data, which loggers get.
        parts: A network, an explorer or a refit as objects. The run plays copies of them.
    """
    options = trainer_options(settings.trainer)
    is_first = is_first_rank(options)
    if not is_first:
        logging.getLogger("lightning_bandits").setLevel(logging.ERROR)

    checkpoint = settings.ckpt_path
    earlier = _folder_before_requeue(settings) if folder is None else None
    if earlier is not None:
        folder = earlier
        if (folder / run_folder.SUMMARY).exists():
            summary = json.loads((folder / run_folder.SUMMARY).read_bytes())
            return Outcome(folder, summary, finished=True, signal=None) if is_first else None
        if (folder / run_folder.CHECKPOINT).exists():
            checkpoint = folder / run_folder.CHECKPOINT

    data_was_given = data is not None
    if data is None:
        data = load_data(settings)
    trainer, module = prepare(settings, data, options, parts)
    if checkpoint is not None:
        _check_checkpoint(checkpoint, module, data)

    wandb_run = None
    if is_first:
        wandb_mode = resolve_mode(settings.wandb.mode)
        folder = folder or _choose_folder(settings, data.name)
        remove_scratch(folder)
        config = run_folder.write_config(folder, settings)
        module.extra_settings = config | name_dataset(settings, data, data_was_given, dataset)
        if wandb_mode != "disabled":
            job_type = "train" if dataset is None else "cell"
            wandb_run = WandbRun(
                settings.wandb, wandb_mode, folder, module.extra_settings, job_type, module
            )
            trainer.loggers = [*trainer.loggers, wandb_run]

    checkpointer = Checkpointer(
        # Ranks above 0 have no folder, and write nothing.
        (folder or Path()) / run_folder.CHECKPOINT,
        rounds=settings.checkpoint_every,
        seconds=settings.checkpoint_seconds,
        at_end=final_checkpoint,
        # The command requeues the job itself, once W&B has finished.
        requeue=False,
    )
    _add_callbacks(trainer, options, settings.log_every, data.delay, checkpointer)

    summary = None
    try:
        fit(trainer, module, data, checkpoint)
        if folder is None or not is_first:
            return None
        if checkpointer.stopped_by:
            progress = {"rounds": module.played}
            return Outcome(folder, progress, finished=False, signal=checkpointer.stopped_by)
        summary = run_folder.write_results(folder, settings, module)
        if wandb_run is not None and settings.wandb.policy:
            wandb_run.log_policy(folder / run_folder.POLICY)
        return Outcome(folder, summary, finished=True, signal=checkpointer.signal)
    finally:
        if wandb_run is not None:
            wandb_run.close(summary)


def prepare(
    settings: RunSettings,
    data: BanditDataModule,
    options: dict[str, Any],
    parts: Parts | None = None,
) -> tuple[Trainer, BanditModule]:
    """Size the run and set its threads. If it is possible, return its Trainer and its module.

    Args:
        settings: The run's settings.
        data: Its data.
        options: What `trainer_options` made of `settings.trainer`.
        parts: As for `run`.
    """
    dtype = getattr(torch, settings.dtype)
    stream = data.open([settings.seed], torch.device("cpu"), dtype)
    size = RunSize(settings, stream)
    trainer = build_trainer(choose_accelerator(options, size))
    share = _choose_share(settings, data, trainer.world_size)
    seeds_per_rank = settings.seeds
    if share == "seeds":
        seeds_per_rank = math.ceil(settings.seeds / trainer.world_size)

    _finished_runs.release()
    available = free_memory(trainer.strategy.root_device, trainer.num_devices)
    _finished_runs.held += size.check_memory(seeds_per_rank, available)
    use_threads(size.threads(seeds_per_rank, trainer.num_devices))

    data.show_notes()
    if data.rounds and stream.stop < data.rounds:
        _log.info(f"The data has only {stream.stop:,} rounds, and each is played once.")
    copies = copy.deepcopy(parts or {})
    return trainer, BanditModule(settings, settings.seed_list, dtype, share, **copies)


def _choose_share(settings: RunSettings, data: BanditDataModule, ranks: int) -> Share:
    if ranks == 1:
        return "seeds"
    share: Share
    if settings.share == "auto":
        is_replay = data.stream.environment.problem.is_replay
        obstacle = obstacle_to_one_learner(settings, data.delay, ranks)
        share = "learner" if is_replay and not obstacle else "seeds"
    else:
        share = settings.share
    check_share(share, settings, settings.seeds, data.delay, ranks)
    return share


def _check_checkpoint(path: Path, module: BanditModule, data: BanditDataModule) -> None:
    """Refuse a checkpoint now. `fit` would too, but only after the run's folder is written to."""
    saved = storage.load(path, migrations.CHECKPOINT)["run"]
    check_resumable(saved, module.identity(data), data, name=str(path))


def _add_callbacks(
    trainer: Any, options: dict[str, Any], log_every: int, delay: int, checkpointer: Checkpointer
) -> None:
    """Add the run's Reporter and Checkpointer, unless the Trainer's options say otherwise."""
    callbacks = callbacks_of(trainer)
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            # This goes into checkpoints, where a Path would not load.
            callback.dirpath = str(checkpointer.path.parent.resolve())

    counts_steps = "log_every_n_steps" in options
    if not counts_steps:
        trainer.log_every_n_steps = max(1, log_every // delay)
    if not any(isinstance(callback, Reporter) for callback in callbacks):
        wants_bar = options.get("enable_progress_bar", True)
        has_lightnings_bar = trainer.progress_bar_callback is not None
        every = None if counts_steps else log_every
        callbacks.append(Reporter(every, progress_bar=wants_bar and not has_lightnings_bar))
    if options.get("enable_checkpointing", True):
        callbacks.append(checkpointer)


def _choose_folder(settings: RunSettings, data_name: str) -> Path:
    """Return a new folder, unless the run goes on in the one that its checkpoint is in."""
    folder = _reopen_checkpoints_folder(settings)
    if folder is None:
        folder = claim_folder(settings.output_dir, f"{settings.algorithm}-{data_name}")
    if slurm.job():
        write_text(folder / _job_marker(settings), "")
    return folder


def _reopen_checkpoints_folder(settings: RunSettings) -> Path | None:
    """Return the checkpoint's own folder, if its run is unfinished or `output_dir` names it."""
    if settings.ckpt_path is None:
        return None
    folder = settings.ckpt_path.parent.parent
    summary = folder / run_folder.SUMMARY
    if settings.output_dir is None:
        is_wanted = not summary.exists()
    else:
        is_wanted = settings.output_dir.resolve() == folder.resolve()
    if not is_wanted or not (folder / run_folder.CONFIG).exists():
        return None
    if summary.exists():
        # A folder with a summary counts as whole, and this one is about to change.
        summary.replace(folder / f"earlier-{run_folder.SUMMARY}")
    return folder


def _folder_before_requeue(settings: RunSettings) -> Path | None:
    """Return where this very command wrote before SLURM requeued its job. Any rank may ask."""
    if not slurm.is_requeued():
        return None
    if settings.output_dir is None:
        patterns = [f"{RUNS}/*"]
    else:
        wanted = glob.escape(str(settings.output_dir))
        patterns = [wanted, f"{wanted}-*", f"{wanted}/*"]
    if settings.ckpt_path is not None:
        patterns.append(glob.escape(str(settings.ckpt_path.parent.parent)))
    for pattern in patterns:
        # Path.glob takes no absolute pattern.
        markers = sorted(glob.glob(f"{pattern}/{_job_marker(settings)}"))  # noqa: PTH207
        if markers:
            return Path(markers[0]).parent
    return None


def _job_marker(settings: RunSettings) -> str:
    """Return the name of the file that ties a folder to one command of one SLURM job."""
    command = hashlib.sha256(settings.model_dump_json().encode()).hexdigest()[:12]
    return f".slurm-{slurm.job()}-{command}"
