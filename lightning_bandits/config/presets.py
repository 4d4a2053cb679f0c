"""What the presets call themselves."""

from functools import cache

from lightning_bandits.config.files import PRESETS, load_config


@cache
def preset_names() -> frozenset[str]:
    names = (load_config(str(path)).get("algorithm") for path in PRESETS.rglob("*.yaml"))
    return frozenset(filter(None, names))
