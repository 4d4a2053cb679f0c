"""Lightning's DDP, fitted to a learner that exchanges its own sums."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from lightning_bandits.config.lightning_packages import OneLightning
from lightning_bandits.errors import BanditError


class BanditDDP(OneLightning, DDPStrategy):
    """DDP's launchers and process group, without its wrapper.

    The wrapper would average gradients across ranks that hold different seeds, and it does not see the
    hand-derived gradients that a shared learner sums through its `Team`.
    """

    def configure_ddp(self) -> None:
        pass


def seed_share(seeds: int, trainer: Trainer) -> slice:
    rank, ranks = trainer.global_rank, trainer.world_size
    return slice(-(-rank * seeds // ranks), -(-(rank + 1) * seeds // ranks))


def gather(value: Any, trainer: Trainer, everyone: bool = True) -> list[Any]:
    """Each rank's value, in rank order. Unless it is for `everyone`, ranks above 0 get only their own."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    if everyone:
        torch.distributed.all_gather_object(values, value)
        return values
    torch.distributed.gather_object(value, values if trainer.is_global_zero else None)
    return values if trainer.is_global_zero else [value]


@contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.distributed.DistError) and "gloo" not in str(error).lower():
            raise
        cause = str(error).splitlines()[0].rpartition("] ")[2].partition(". ")[0]
        raise BanditError(f"Another rank stopped or cannot be reached ({cause}).") from error
