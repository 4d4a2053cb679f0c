"""What `--wandb` can be told. What is left unset follows W&B's own variables and settings files."""

from typing import Literal

from lightning_bandits.config.settings import Settings

PROJECT = "lightning-bandits"


class WandbSettings(Settings):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto follows WANDB_MODE, `wandb offline` and `wandb disabled`; else it is online if you are logged in."""
    project: str | None = None
    """By default WANDB_PROJECT or that of `wandb init`, or else lightning-bandits."""
    entity: str | None = None
    """Your W&B user or team."""
    group: str | None = None
    """By default WANDB_RUN_GROUP, or else the algorithm and the data set."""
    tags: list[str] = []
    """They are added to WANDB_TAGS."""
    seed_curves: bool = False
    """Log each seed's curve too, beside their mean."""
    policy: bool = False
    """Log the finished run's policy.pt as an artifact."""
