"""A user's network, as an object or as a class that each seed builds."""

import copy
import inspect
from collections.abc import Callable, Sequence

import torch
from torch import nn

from lightning_bandits.algorithm import Algorithm
from lightning_bandits.config.class_paths import construct, find_class
from lightning_bandits.core.contracts import Network
from lightning_bandits.core.networks.probe import Probe, find_head
from lightning_bandits.core.networks.wrapped import ModuleNetwork
from lightning_bandits.core.randomness import generator
from lightning_bandits.core.types import Problem, Rounds
from lightning_bandits.errors import BanditError

OwnNetwork = nn.Module | Callable[..., nn.Module]


def configured_network(
    settings: Algorithm,
    problem: Problem,
    seeds: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
    own: OwnNetwork | None = None,
) -> Network:
    """One module per seed: an object and copies of it, or what a constructor makes of the sizes that it names."""
    options, items = settings.network, problem.item_features
    own = find_class(str(options.class_path), nn.Module) if own is None else own
    if isinstance(own, nn.Module):
        modules = [own, *(copy.deepcopy(own) for _ in seeds[1:])]
    else:
        asked = inspect.signature(own).parameters
        arguments = {name: size for name, size in problem.sizes.items() if name in asked} | options.init_args
        modules = [_seeded(own, arguments, seed) for seed in seeds]
    probes = []
    for module in modules:
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise BanditError(f"{type(module).__name__} has lazy layers. Size them from a `features` argument.")
        head = find_head(module, options.head, problem.arms if problem.is_table else 1)
        probes.append(Probe(module.to(device, dtype), head, settings.loss == "logistic"))
    network = ModuleNetwork(probes, None if items is None else items.to(device, dtype))
    blank = torch.zeros(1, 1, 1, problem.sizes["features"], device=device, dtype=dtype)
    first_arm = torch.zeros(1, 1, 1, device=device, dtype=torch.long)
    network.trace(Rounds(None, blank) if problem.candidate_size else Rounds(blank[0], None, first_arm))
    return network


def _seeded(make: Callable[..., nn.Module], arguments: dict[str, object], seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.set_rng_state(generator(seed, "network").get_state())
        return construct(make, arguments)
