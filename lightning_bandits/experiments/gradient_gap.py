"""g(m): how much of the gradient the features phi leave out. The proof needs it to tend to 0."""

from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from lightning_bandits.core.features import choose_layers
from lightning_bandits.datamodules.base import BanditDataModule, Batch
from lightning_bandits.experiments.run import prepare
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.experiments.trainer import fit, trainer_options


class GradientGap(Callback):
    """Tracks the largest squared norm of any candidate's gradient outside phi's layers."""

    def __init__(self, seeds: int) -> None:
        self.largest = torch.zeros(seeds, device="cpu")

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Batch, index: int) -> None:
        network = module.reward_model.ema_network
        inside = choose_layers(network.layer_names, module.algorithm.explorer.layers)
        outside = tuple(name for name in network.layer_names if name not in inside)
        _, factors = network.score(batch.rounds, outside)
        squared_norms = sum(factor.squared_norm() for factor in factors)
        if isinstance(squared_norms, Tensor):
            largest = squared_norms.amax((1, 2))
            self.largest = self.largest.to(largest).maximum(largest)


def measure_gap(settings: RunSettings, data: BanditDataModule) -> dict[str, Tensor]:
    """Play one run, and return each seed's g(m) in two forms, which are both over sqrt(m).

    The proof has the norm. The published Table 3 is nearer to the squared norm.
    """
    gap = GradientGap(settings.seeds)
    options = trainer_options(settings.trainer) | {"callbacks": [gap], "devices": 1}
    trainer, module = prepare(settings, data, options)
    fit(trainer, module, data)
    squared_norm = gap.largest.cpu()
    root_of_width = module.reward_model.network.width**0.5
    return {
        "norm": squared_norm.sqrt() / root_of_width,
        "squared norm": squared_norm / root_of_width,
    }
