"""Deciding whether a checkpoint belongs to the run that wants to resume it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_bandits.algorithm import Algorithm
from lightning_bandits.datamodules import BanditDataModule
from lightning_bandits.errors import BanditError
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.io import storage

_DECISIVE = {*Algorithm.model_fields, "seed", "seeds", "dtype"} - {"algorithm"}


def identity(settings: RunSettings, data: BanditDataModule) -> dict[str, Any]:
    """Everything that decides a run's actions. The number of rounds and of devices does not."""
    return {
        "data": data_identity(settings, data),
        "settings": _decisive(settings) | {"delay or data.partition": data.delay},
    }


def data_identity(settings: RunSettings, data: BanditDataModule) -> str:
    """A data module of your own may not say what its arguments change, so they count too."""
    arguments = settings.data.class_path and json.dumps(settings.data.init_args, sort_keys=True)
    return data.fingerprint() + (arguments or "")


def load_checkpoint(path: Path, settings: RunSettings, data: BanditDataModule) -> dict[str, Any]:
    checkpoint = storage.load(path, "checkpoint")
    saved, wanted = checkpoint["identity"], identity(settings, data)
    if saved["data"] != wanted["data"]:
        raise BanditError(f"{path} is from a run on other data, or with other preprocessing.")
    # A setting that is newer than the checkpoint had its default there.
    defaults = _decisive(RunSettings())
    if changes := list(_differences(defaults, saved["settings"], wanted["settings"])):
        raise BanditError(
            f"{path} is from a run with other settings: {'; '.join(changes)}. "
            "Resume it with the config.yaml in its folder."
        )
    played, stop = checkpoint["agent"]["rounds_seen"], data.stream.stop
    if played > stop:
        raise BanditError(f"{path} has already played {played:,} rounds, more than this run's {stop:,}.")
    if played < stop and played % data.delay:
        raise BanditError(
            f"{path} ended inside a group of {data.delay:,} rounds and has refitted on it, so extending it "
            "would differ from a longer run. Start that run afresh."
        )
    return checkpoint


def _decisive(settings: RunSettings) -> dict[str, Any]:
    return settings.model_dump(mode="json", include=_DECISIVE)


def _differences(defaults: dict[str, Any], saved: dict[str, Any], wanted: dict[str, Any]) -> Iterator[str]:
    for key, value in wanted.items():
        old: Any = saved.get(key, defaults.get(key))
        if isinstance(value, dict) and key != "init_args":
            yield from (f"{key}.{change}" for change in _differences(defaults[key], old, value))
        elif old != value:
            yield f"{key} was {old}, not {value}"
