"""Building the Trainer from `--trainer.*` options."""

import copy
import inspect
import logging
import os
import signal
import sys
import warnings
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.accelerators import AcceleratorRegistry
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_bandits.config.class_paths import search_working_folder
from lightning_bandits.distributed import BanditDDP, explaining_lost_ranks
from lightning_bandits.errors import BanditError, suggestion

_FIXED: dict[str, tuple[tuple[Any, ...], str]] = {
    "max_epochs": ((1,), "a run goes through its rounds once; set --rounds"),
    "min_epochs": ((0, 1), "a run goes through its rounds once; set --rounds"),
    "limit_train_batches": ((), "it would shorten the run behind its settings' back; set --rounds"),
    "fast_dev_run": ((False,), "it would shorten the run behind its settings' back; set --rounds"),
    "precision": ((32, "32-true"), "it would not reach the refit; set --dtype"),
    "accumulate_grad_batches": ((1,), "it would change the refit; set --delay or --refit.batch_size"),
    "gradient_clip_val": ((0,), "it would not reach the agent's refit"),
    "overfit_batches": ((0,), "no round is played twice"),
    "sync_batchnorm": ((False,), "batch norm stays in eval mode"),
    "strategy": (
        ("auto", "ddp"),
        "only ddp keeps the algorithm as it is; --share says what the ranks divide",
    ),
}


def trainer_options(given: dict[str, Any]) -> dict[str, Any]:
    """The checked options, with their class paths built and the devices settled."""
    known = inspect.signature(Trainer.__init__).parameters
    options = {key: value for key, value in given.items() if value is not None}
    for key, value in options.items():
        if key not in known:
            raise BanditError(f"Unknown setting 'trainer.{key}'.{suggestion(key, known)}")
        if key in _FIXED and value not in _FIXED[key][0]:
            raise BanditError(f"--trainer.{key} {value} is refused: {_FIXED[key][1]}.")
    options = {key: value for key, value in options.items() if key not in _FIXED}
    if options.get("accelerator", "auto") == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if options["accelerator"] == "gpu":
        options["accelerator"] = "cuda"
    if options["accelerator"] not in ("cpu", "cuda"):
        raise BanditError("--trainer.accelerator must be cpu or gpu (CUDA): Z is held in float64.")
    if not AcceleratorRegistry.get(options["accelerator"]).is_available():
        raise BanditError("--trainer.accelerator asks for a GPU, but PyTorch sees none.")
    # Lightning's default would start DDP wherever several GPUs are visible. Launchers say what they started.
    started = os.environ.get("LOCAL_WORLD_SIZE", "1")
    return {"devices": int(started), "num_nodes": 1} | _typed(options)


def count_ranks(options: dict[str, Any]) -> int:
    accelerator, devices = AcceleratorRegistry.get(options["accelerator"]), options["devices"]
    try:
        parsed = accelerator.parse_devices(accelerator.auto_device_count() if devices == "auto" else devices)
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise BanditError(f"--trainer.devices {devices}: {error}") from error
    return int(options["num_nodes"]) * (parsed if isinstance(parsed, int) else len(parsed))


def quiet_lightning() -> None:
    """Its tips and warnings are about data loaders and optimisers that a run does not have."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="pytorch_lightning")


def build_trainer(options: dict[str, Any]) -> Trainer:
    """A Trainer with no logger, progress bar or checkpoints of Lightning's, unless the options name them."""
    quiet_lightning()
    strategy = BanditDDP() if count_ranks(options) > 1 else "auto"
    given = options.get("callbacks") or []
    given = given if isinstance(given, list) else [given]
    ours = {
        "max_epochs": 1,
        "strategy": strategy,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in given),
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in given),
    }
    try:
        return Trainer(**{"logger": False, "enable_model_summary": False} | options | ours)  # type: ignore[arg-type]
    except (TypeError, ValueError, MisconfigurationException) as error:
        raise BanditError(f"The Trainer refuses its options: {error}") from error


def fit(trainer: Trainer, module: LightningModule, data: LightningDataModule) -> None:
    try:
        with explaining_lost_ranks():
            trainer.fit(module, datamodule=data)
    except MisconfigurationException as error:
        raise BanditError(" ".join(str(error).split())) from error
    except SIGTERMException:
        sys.exit(128 + signal.SIGTERM)  # Lightning would exit with 0, as if the run had finished


def _typed(options: dict[str, Any]) -> dict[str, Any]:
    others = {key: value for key, value in options.items() if key not in ("accelerator", "devices")}
    if not others:
        return options
    from jsonargparse import ArgumentError, ArgumentParser

    search_working_folder()
    parser = ArgumentParser(exit_on_error=False)
    skipped = set(inspect.signature(Trainer.__init__).parameters) - set(others)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, skip=skipped)
    try:
        parsed = parser.instantiate(parser.parse_object({"trainer": copy.deepcopy(others)}))["trainer"]
    except (ArgumentError, TypeError, ValueError) as error:
        raise BanditError(" ".join(str(error).split())) from error
    return options | {key: parsed[key] for key in others}
