"""A user's network, named in a config by its class path."""

import inspect
from collections.abc import Sequence

import torch
from torch import nn

from lightning_bandits.algorithm import Algorithm
from lightning_bandits.config.class_paths import find_class, instantiate
from lightning_bandits.core.networks.base import Network
from lightning_bandits.core.networks.probe import Probe, find_head
from lightning_bandits.core.networks.wrapped import ModuleNetwork
from lightning_bandits.core.problem import Problem
from lightning_bandits.core.randomness import generator
from lightning_bandits.core.types import Rounds
from lightning_bandits.errors import BanditError


def configured_network(
    settings: Algorithm, problem: Problem, seeds: Sequence[int], device: torch.device, dtype: torch.dtype
) -> Network:
    """One module per seed. Its constructor is told the data's sizes if it asks for them by name."""
    options, items = settings.network, problem.item_features
    assert options.class_path is not None
    sizes = {"features": problem.candidate_size or problem.context_size, "arms": problem.arms}
    if items is not None:
        sizes |= {"items": items.shape[0], "item_features": items.shape[1]}
        items = items.to(device, dtype)
    asked = inspect.signature(find_class(options.class_path, nn.Module)).parameters
    arguments = {name: size for name, size in sizes.items() if name in asked} | options.init_args
    outputs = problem.arms if items is None and not problem.candidate_size else 1
    probes = []
    for seed in seeds:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.set_rng_state(generator(seed, "network").get_state())
            module = instantiate(options.class_path, nn.Module, arguments).to(device, dtype)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise BanditError(f"{options.class_path} has lazy layers. Size them from a `features` argument.")
        probes.append(Probe(module, find_head(module, options.head, outputs), settings.loss == "logistic"))
    network = ModuleNetwork(probes, items)
    blank = torch.zeros(1, 1, 1, sizes["features"], device=device, dtype=dtype)
    first_arm = torch.zeros(1, 1, 1, device=device, dtype=torch.long)
    network.trace(Rounds(None, blank) if problem.candidate_size else Rounds(blank[0], None, first_arm))
    return network
