"""Choosing and loading a run's data."""

from pathlib import Path

from lightning_bandits.config.class_paths import instantiate
from lightning_bandits.datamodules import (
    BanditDataModule,
    ReplayDataModule,
    SphereDataModule,
    TableDataModule,
    WheelDataModule,
)
from lightning_bandits.environments.synthetic import REWARDS
from lightning_bandits.errors import BanditError, suggestion
from lightning_bandits.experiments.settings import DataSettings, RunSettings
from lightning_bandits.logs.open import open_log
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.logs.synthetic import synthetic_log
from lightning_bandits.tables.labelled import read_labelled
from lightning_bandits.tables.named import NAMES, load_named

STREAMS = (*REWARDS, "wheel")


def load_data(settings: RunSettings) -> BanditDataModule:
    options = settings.data
    if options.kind == "log" and options.class_path is None:
        return _replay(settings)
    if options.class_path is not None:
        data = instantiate(options.class_path, BanditDataModule, options.init_args)  # type: ignore[type-abstract]
    elif options.path is not None or (options.name or "").lower() not in STREAMS:
        data = _table(options)
    elif (shape := str(options.name).lower()) == "wheel":
        data = WheelDataModule(options.delta, 0.01 if options.noise is None else options.noise)
    else:
        noise = 0.1 if options.noise is None else options.noise
        data = SphereDataModule(shape, options.arms, options.features, noise)
    data.rounds = settings.rounds or data.rounds or (None if isinstance(data, ReplayDataModule) else 10_000)
    if settings.delay > 1:
        data.delay = settings.delay
    return data


def _path(options: DataSettings) -> Path | None:
    return options.path and (options.dir or Path()) / options.path


def _table(options: DataSettings) -> TableDataModule:
    if (path := _path(options)) is not None:
        table, name = read_labelled(path, options.target, options), path.name.partition(".")[0]
    elif options.target is not None:
        raise BanditError("--data.target names a column of your own table, so it needs --data.path too.")
    elif (name := (options.name or "digits").lower()) not in NAMES:
        names = (*NAMES, *STREAMS)
        raise BanditError(
            f"There is no data set {name!r}.{suggestion(name, names)} The names are {', '.join(names)}; "
            "for a file of your own, use --data.path."
        )
    else:
        table = load_named(name, options.dir, options)
    data = TableDataModule(table, name, options.preprocessing)
    if options.holdout:
        data.set_aside(options.holdout, options.play_holdout)
    return data


def _replay(settings: RunSettings) -> ReplayDataModule:
    options = settings.data
    if settings.delay != 1 or settings.refit.window is not None:
        raise BanditError("In replay, --data.partition is the delay and --data.initial is the window.")
    if settings.refit.batches == "sample" and settings.refit.solver != "off":
        raise BanditError("Replay trains on its whole window: set --refit.batches pass, as the replay presets do.")
    if options.holdout or options.target:
        raise BanditError("--data.holdout and --data.target are for tables. A log's clicks are in --data.click.")
    if options.name is not None:
        raise BanditError(f"Replay needs a click log from --data.path, not the data set {options.name!r}.")
    if (path := _path(options)) is None:
        log, name = synthetic_log(options.events, options.log_seed), "synthetic log"
    else:
        log_format = LogFormat(**options.model_dump(include=set(LogFormat.model_fields)))
        log, name = open_log(path, log_format), path.name
    return ReplayDataModule(log, name, options.partition, options.initial, options.preprocessing, settings.rounds)
