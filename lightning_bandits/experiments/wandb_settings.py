"""What `--wandb` can be told."""

from typing import Literal

from lightning_bandits.config.settings import Settings


class WandbSettings(Settings):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto follows WANDB_MODE; without it, it is online when you are logged in and offline otherwise."""
    project: str = "lightning-bandits"
    entity: str | None = None
    group: str | None = None
    """By default the algorithm and the data set."""
    tags: list[str] = []
