"""Choosing a point of a cell's grid on other seeds and, where there are any to spare, other data."""

import logging
from collections.abc import Callable

from lightning_bandits.config.files import Tree, merge
from lightning_bandits.datamodules import BanditDataModule, ReplayDataModule, TableDataModule
from lightning_bandits.errors import BanditError
from lightning_bandits.experiments.comparison_settings import Cell, TuningSettings
from lightning_bandits.experiments.run import prepare
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.experiments.trainer import build_trainer, fit, trainer_options

_log = logging.getLogger(__name__)

Loader = Callable[[RunSettings], BanditDataModule]


def data_changes(cell: Cell, tuning: TuningSettings, load: Loader) -> tuple[Tree, Tree]:
    """What to change in the cell's settings for its tuning runs, and for its reported run."""
    settings = cell.settings()
    for_tuning = {"rounds": tuning.rounds, "seed": tuning.seed, "seeds": tuning.seeds, "data": tuning.data}
    data, options = load(settings), settings.data
    if isinstance(data, ReplayDataModule):
        other = merge({"data": {"log_seed": options.log_seed + tuning.seed}}, for_tuning)
        if cell.candidates and load(cell.settings(None, other)).fingerprint() == data.fingerprint():
            raise BanditError("Tuning would use the reported log. Give --tuning.data.path, or --tuning null.")
        return other, {}
    if isinstance(data, TableDataModule) and not tuning.data:
        spare = len(data.labels) - (data.rounds or 0) >= tuning.rounds
        if rows := options.holdout or (tuning.rounds if spare else 0):
            return for_tuning | {"data": {"holdout": rows, "play_holdout": True}}, {"data": {"holdout": rows}}
    return for_tuning, {}


def try_point(settings: RunSettings, load: Loader) -> float | None:
    """The mean regret, or minus the mean reward where regret is unknown. None if the refit diverges."""
    trainer, data = build_trainer(trainer_options(settings.trainer)), load(settings)
    module = prepare(settings, data, trainer)
    try:
        fit(trainer, module, data)
    except BanditError as error:
        if not hasattr(module, "agent"):
            raise
        _log.warning(f"A point of the grid is dropped. {error}")
        return None
    summary = module.results.summary()
    return summary["total_regret"]["mean"] if "total_regret" in summary else -summary["total_reward"]["mean"]
