"""`fit`: from any log to a policy, with a verdict on the events that it has not used."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from lightning_bandits.algorithm import Algorithm, NonNegative, Positive
from lightning_bandits.config.settings import Settings, Source, UserPath, Whole
from lightning_bandits.errors import BanditError
from lightning_bandits.evaluation.estimators import evaluate
from lightning_bandits.evaluation.leaks import refuse_leaks
from lightning_bandits.evaluation.verdict import Evaluation
from lightning_bandits.experiments import trainer as trainers
from lightning_bandits.experiments.reports import run_folder
from lightning_bandits.experiments.reports.evaluation import findings, write_report
from lightning_bandits.experiments.settings import WandbSettings
from lightning_bandits.experiments.tracking import WandbRun, resolve_mode
from lightning_bandits.fitting.data import STEPS_PER_CHECK, LogDataModule
from lightning_bandits.fitting.module import (
    Imitation,
    LastLayerCallback,
    RewardRegression,
    TowerTraining,
)
from lightning_bandits.io.files import claim_folder
from lightning_bandits.io.text import for_terminal
from lightning_bandits.logs.log import ClickLog
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.serving.fitted import CautiousExplorer, WideAndDeep
from lightning_bandits.serving.offline import name_of_source, open_source
from lightning_bandits.serving.policy import Policy

_log = logging.getLogger(__name__)
_HOLDOUT_SHARE = 0.2
_MAX_HOLDOUT = 100_000
_MIN_EVENTS = 10
_MAX_STEPS = 3000
"""Training stops here, or after two passes if the log is so long that those take more steps."""


class FitSettings(Settings):
    """Fit a policy to a click log, and judge it on the latest events, which are held out."""

    log: Source
    """The log: a file, a folder, a glob, or a store's URL such as sqlite:///bandit.db."""
    output_dir: UserPath | None = None
    """Where policy.pt and the verdict go. By default, a new folder under runs."""
    holdout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of the events that is kept for the verdict. By default a fifth, up to 100,000
    events, or none if the log cannot give a verdict."""
    caution: NonNegative = 0.5
    """By how many posterior deviations each candidate's predicted score is lowered."""
    nu: Positive = 0.1
    """The policy draws each score with this share of the posterior's variance."""
    seed: Whole = 0
    """Sets the starting weights, the order of the events and the policy's draws."""
    data: LogFormat = LogFormat()
    wandb: WandbSettings = WandbSettings()


@dataclass(frozen=True)
class FitResult:
    """What `fit` gives.

    Args:
        policy: The policy, as `load_policy` would give it.
        evaluation: What `evaluate` finds on the held-out events, or None if there are none.
        folder: Where `policy.pt` and `summary.json` are.
    """

    policy: Policy
    evaluation: Evaluation | None
    folder: Path


def fit(log: str | Path, output_dir: str | Path | None = None, **options: Any) -> FitResult:
    """Fit a policy to a click log, as `lightning-bandits fit` does.

    Args:
        log: A file, a folder, a glob or a store's URL. It needs no propensities.
        output_dir: Where the policy and the verdict go. By default, a new folder under `runs`.
        **options: The command's other flags, such as `holdout=0.1` or `data={"item": "sku"}`.

    Raises:
        BanditError: If the log cannot be read, or has a column that was recorded after the choice.

    Examples:
        >>> result = fit("clicks.csv", "run")
        >>> result.evaluation.verdict
        'better'
    """
    return run_fit(FitSettings.read({"log": log, "output_dir": output_dir, **options}))


def run_fit(settings: FitSettings) -> FitResult:
    """Fit, judge, and write the folder."""
    if settings.wandb.seed_curves:
        raise BanditError("wandb.seed_curves would have no effect: fit has one seed.")
    wandb_mode = resolve_mode(settings.wandb.mode)
    log = open_source(settings.log, settings.data)
    for note in log.notes:
        _log.info(for_terminal(note))
    count = _count_training_events(log, settings.holdout)
    refuse_leaks(log)

    folder = claim_folder(settings.output_dir, "fit")
    config = settings.model_dump(mode="json", exclude={"output_dir"})
    wandb_run = None
    if wandb_mode != "disabled":
        names = {"algorithm": "fit", "dataset": name_of_source(settings.log)}
        wandb_run = WandbRun(settings.wandb, wandb_mode, folder, config | names, job_type="fit")
    summary = None
    try:
        _log.info(f"Fitting to {count:,} of the {len(log):,} events.")
        policy = train_policy(log, count, settings, [wandb_run] if wandb_run else [])
        policy.save(folder / run_folder.POLICY)
        evaluation = evaluate(log, policy) if count < len(log) else None
        about_fit = {"fitted_events": count, "settings": config}
        write_report(folder, evaluation, log, config["log"], run_folder.POLICY, about_fit)
        summary = {"fitted_events": count} | (findings(evaluation) if evaluation else {})
        if wandb_run is not None and settings.wandb.policy:
            wandb_run.log_policy(folder / run_folder.POLICY)
    finally:
        if wandb_run is not None:
            wandb_run.close(summary)
    return FitResult(policy, evaluation, folder)


def train_policy(
    log: ClickLog, count: int, settings: FitSettings, loggers: Sequence[Logger] = ()
) -> Policy:
    """Return the policy that a log's first `count` events give."""
    data = LogDataModule(log, count, settings.seed)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        network = WideAndDeep(data.problem)
    explorer = CautiousExplorer(network, settings.nu, settings.caution, data.reward_scale)

    def train(module: TowerTraining, most_steps: int, *callbacks: Callback) -> None:
        options = trainers.trainer_options({"accelerator": "cpu", "devices": 1, "num_nodes": 1})
        options |= {
            "logger": list(loggers),
            "callbacks": list(callbacks),
            "max_steps": most_steps,
            "val_check_interval": STEPS_PER_CHECK,
            "num_sanity_val_steps": -1,
        }
        trainers.fit(trainers.build_trainer(options), module, data)

    imitation = Imitation(network)
    if not log.uniform:
        train(imitation, _MAX_STEPS // 2)
    regression = RewardRegression(network, data.loss, imitation.events_seen)
    most_steps = max(_MAX_STEPS, 2 * count // data.batch_size)
    train(regression, most_steps, LastLayerCallback(network, explorer, data))
    return Policy(
        Algorithm.read({"algorithm": "fit", "loss": data.loss_name, "nu": settings.nu}),
        data.problem,
        data.policy_inputs()
        | {"fitted": {"caution": settings.caution, "reward_scale": data.reward_scale}},
        settings.seed,
        {"network": network.tensors(), "explorer": explorer.state_dict()},
    )


def _count_training_events(log: ClickLog, holdout: float | None) -> int:
    """Return how many events come before those that are held out."""
    if holdout:
        log.require_propensities()
    if holdout is not None:
        held_out = round(holdout * len(log))
    elif log.uniform is None:
        _log.info(
            "The log does not give every event's propensity, so there will be no verdict. "
            "All its events are used for training."
        )
        held_out = 0
    elif _is_grouped(log):
        _log.info(
            "The rows have no time, and are sorted by item or by reward. So there are no latest "
            "events to hold out for a verdict."
        )
        held_out = 0
    else:
        held_out = min(int(_HOLDOUT_SHARE * len(log)), _MAX_HOLDOUT)
    count = len(log) - held_out
    if count < _MIN_EVENTS:
        raise BanditError(f"There are {count} events to fit to, and {_MIN_EVENTS} are needed.")
    return count


def _is_grouped(log: ClickLog) -> bool:
    """Return whether a log without times has each item's rows together, or each reward's."""
    if log.times(len(log) - 1, len(log)).any():
        return False
    item_changes = 0
    rises = 0
    falls = 0
    for start in range(0, len(log), _MAX_HOLDOUT):
        items, rewards = log.outcomes(start, start + _MAX_HOLDOUT + 1)
        item_changes += int(np.count_nonzero(np.diff(items)))
        rises += int(np.count_nonzero(np.diff(rewards) > 0))
        falls += int(np.count_nonzero(np.diff(rewards) < 0))
    is_by_item = 0 < item_changes < len(log.items) < len(log) / 2
    return is_by_item or bool(rises) != bool(falls)
