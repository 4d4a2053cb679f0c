"""Choosing and loading a run's data."""

import copy
import hashlib
import json
from pathlib import Path

from torch.utils.data import Dataset

from lightning_bandits.config.class_paths import construct, find_class, instantiate
from lightning_bandits.datamodules import (
    BanditDataModule,
    DatasetDataModule,
    DriftDataModule,
    ReplayDataModule,
    SphereDataModule,
    TableDataModule,
    WheelDataModule,
)
from lightning_bandits.datamodules.base import ENDLESS_ROUNDS
from lightning_bandits.environments.synthetic import REWARDS
from lightning_bandits.errors import BanditError, suggestion
from lightning_bandits.experiments.settings import WARM_START_KEYS, DataSettings, RunSettings
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.logs.synthetic import synthetic_log
from lightning_bandits.serving.offline import name_of_source, open_source
from lightning_bandits.tables.labelled import Table, read_labelled
from lightning_bandits.tables.named import NAMES, load_named

STREAMS = (*REWARDS, "wheel", "drift")


def load_data(settings: RunSettings, given: BanditDataModule | None = None) -> BanditDataModule:
    """Return the data module that a run's settings describe, or a copy of the given one."""
    options = settings.data
    if given is None and options.kind == "log" and options.class_path is None:
        return _replay(settings)

    path = _path(options)
    data: BanditDataModule
    if given is not None:
        data = copy.copy(given)
        if options.holdout and isinstance(data, TableDataModule):
            data.set_aside(options.holdout, options.play_holdout)
    elif options.class_path is not None:
        data = _custom(options.class_path, settings)
    elif path is not None:
        table = read_labelled(
            path,
            options.target,
            options,
            multilabel=options.multilabel,
            rewards=options.rewards,
            ignore=options.ignore,
        )
        data = _table(table, path.name.partition(".")[0], options)
    else:
        data = _named((options.name or "digits").lower(), options)

    if options.warm_start is not None:
        if not isinstance(data, TableDataModule):
            raise BanditError("--data.warm_start is for a table or a click log.")
        data.warm_start(
            options.warm_start, LogFormat(**options.model_dump(include=WARM_START_KEYS))
        )

    data.rounds = settings.rounds or data.rounds
    if not data.rounds and not isinstance(data, ReplayDataModule):
        data.rounds = ENDLESS_ROUNDS
    if settings.delay > 1:
        data.delay = settings.delay
    return data


def data_identity(data: BanditDataModule) -> str:
    """Return text that changes with the data, and with the arguments of a user's data module."""
    return data.fingerprint() + (data.config_arguments or "")


def name_dataset(
    settings: RunSettings, data: BanditDataModule, was_given: bool, chosen: str | None
) -> dict[str, str]:
    """Return what loggers call the data, so that two data sets of one kind are told apart.

    Args:
        settings: The run's settings.
        data: Its data.
        was_given: Whether that was passed as an object, which the settings need not describe.
        chosen: A comparison's name for it.

    Returns:
        `dataset_name`, a digest as `dataset_id`, and `dataset`. That is the chosen name, or a
        built-in name with its changed settings, or the user's name with the start of the digest.
    """
    options = settings.data
    digest = hashlib.sha256(data_identity(data).encode()).hexdigest()[:12]
    if was_given or options.path or options.class_path:
        details = [digest[:6]]
    else:
        named_by = {"kind", "name", "dir"}
        changed = options.model_dump(mode="json", exclude_defaults=True, exclude=named_by)
        details = [f"{key} {value}" for key, value in changed.items()]
    label = f"{data.name} ({', '.join(details)})" if details else data.name
    return {"dataset": chosen or label, "dataset_name": data.name, "dataset_id": digest}


def _path(options: DataSettings) -> Path | None:
    if isinstance(options.path, str):
        raise BanditError(
            "--data.path is a URL, but a table must be a file. To learn from a store, use "
            "`lightning-bandits fit`."
        )
    if options.path is None or options.dir is None:
        return options.path
    return options.dir / options.path


def _custom(class_path: str, settings: RunSettings) -> BanditDataModule:
    arguments = settings.data.init_args
    kind = find_class(class_path, object)
    data: BanditDataModule
    if issubclass(kind, Dataset):
        data = DatasetDataModule(construct(kind, arguments), settings.rounds)
    else:
        data = instantiate(class_path, BanditDataModule, arguments)  # type: ignore[type-abstract]
    data.config_arguments = json.dumps(arguments, sort_keys=True)
    return data


def _named(name: str, options: DataSettings) -> BanditDataModule:
    if name in STREAMS:
        return _stream(name, options)
    if name not in NAMES:
        names = (*NAMES, *STREAMS)
        raise BanditError(
            f"There is no data set {name!r}.{suggestion(name, names)} The names are "
            f"{', '.join(names)}; for a file of your own, use --data.path."
        )
    return _table(load_named(name, options.dir, options, options.ignore), name, options)


def _stream(name: str, options: DataSettings) -> BanditDataModule:
    noise = options.noise
    if noise is None:
        noise = 0.01 if name == "wheel" else 0.1
    if name == "wheel":
        return WheelDataModule(options.delta, noise)
    if name == "drift":
        return DriftDataModule(
            options.change, options.period, options.arms, options.features, noise
        )
    return SphereDataModule(name, options.arms, options.features, noise)


def _table(table: Table, name: str, options: DataSettings) -> TableDataModule:
    data = TableDataModule(
        table,
        name=name,
        preprocessing=options.preprocessing,
        arm_table=options.arm_table,
        text_model=options.text_model,
        max_levels=options.max_levels,
    )
    if options.holdout:
        data.set_aside(options.holdout, options.play_holdout)
    return data


def _replay(settings: RunSettings) -> ReplayDataModule:
    _check_replay_settings(settings)
    options = settings.data
    path = options.path if isinstance(options.path, str) else _path(options)
    log_format = LogFormat(**options.model_dump(include=set(LogFormat.model_fields)))
    if path is None:
        log = synthetic_log(options.events, options.log_seed)
        name = "synthetic log"
    else:
        log = open_source(path, log_format)
        name = name_of_source(path)
    data = ReplayDataModule(
        log, name, options.partition, options.initial, options.preprocessing, settings.rounds
    )
    if options.warm_start is not None:
        data.warm_start(options.warm_start, log_format)
    return data


def _check_replay_settings(settings: RunSettings) -> None:
    if settings.delay != 1 or settings.refit.window is not None:
        raise BanditError(
            "In replay, --data.partition is the delay and --data.initial is the window."
        )
    if settings.refit.batches == "sample" and settings.refit.solver != "off":
        raise BanditError(
            "Replay trains on its whole window: set --refit.batches pass, as the replay presets do."
        )
