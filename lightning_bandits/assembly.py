"""Building an agent from an algorithm's settings."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from lightning_bandits import explorers
from lightning_bandits.algorithm import Algorithm
from lightning_bandits.config.class_paths import instantiate
from lightning_bandits.core.agent import Agent
from lightning_bandits.core.features import choose_layers
from lightning_bandits.core.history import History
from lightning_bandits.core.losses import LOSSES
from lightning_bandits.core.networks.base import Network
from lightning_bandits.core.networks.blocks import BlockMLP
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.core.networks.layers import Initialiser, Layer
from lightning_bandits.core.networks.mlp import MLP
from lightning_bandits.core.precision import make_precision
from lightning_bandits.core.problem import Problem
from lightning_bandits.core.refit.base import Refit
from lightning_bandits.core.refit.gradient import GradientRefit
from lightning_bandits.core.refit.ridge import RidgeRefit
from lightning_bandits.core.team import ALONE, Team
from lightning_bandits.errors import BanditError
from lightning_bandits.fast_agent import FastAgent, is_default_recipe
from lightning_bandits.kernels.agent import CompiledAgent
from lightning_bandits.kernels.refit import CompiledRefit


def build_agent(
    settings: Algorithm,
    network: Network,
    seeds: Sequence[int],
    history: History | None = None,
    team: Team = ALONE,
) -> Agent:
    lam, nu = settings.lambda_and_nu(network.width)
    explorer, refit = _explorer(settings, network, lam, nu), _refit(settings, network, lam, seeds)
    history = History(settings.refit.window) if history is None else history
    kind: type[Agent] = Agent
    if is_default_recipe(network, explorer, refit, history):
        kind = FastAgent
    elif _has_kernels(network):
        kind = CompiledAgent
    return kind(network, explorer, refit, history, seeds, settings.explorer.timing, settings.explorer.discount, team)


def build_network(
    settings: Algorithm,
    problem: Problem,
    seeds: Sequence[int],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Network:
    if settings.loss == "logistic" and not problem.unit_rewards:
        raise BanditError("The logistic loss needs rewards between 0 and 1. Set --loss squared for this data.")
    options = settings.network
    if options.class_path is not None:
        from lightning_bandits.core.networks.configured import configured_network

        return configured_network(settings, problem, seeds, torch.device(device), dtype)
    make, hidden = Initialiser(seeds, torch.device(device), dtype), options.hidden
    is_table = not problem.candidate_size and problem.item_features is None
    if options.kind != "auto" and not is_table:
        raise BanditError(f"network.kind {options.kind} is for labelled tables only.")
    if options.item_heads and problem.item_features is None:
        raise BanditError("network.item_heads is for click logs only.")
    if options.kind == "proof":
        first = make.mirrored(2 * problem.context_size, hidden[0], problem.arms)
        later = [make.mirrored(*sizes) for sizes in pairwise(hidden)]
        return BlockMLP([first, *later, make.cancelling(hidden[-1])], mirrored=True)

    def stack(sizes: list[int], outputs: int = 1) -> list[Layer]:
        layers = [make.default(*pair) for pair in pairwise(sizes)]
        if options.start == "neutral":
            typical = LOSSES[settings.loss].output_for(problem.typical_reward)
            return [*layers, make.neutral(sizes[-1], typical, outputs)]
        last = make.default(sizes[-1], outputs)
        return [*layers, Layer(last.weight, last.bias, outputs)]

    if options.kind == "blocks":
        return BlockMLP([make.default(problem.context_size, hidden[0], problem.arms), *stack(hidden)])
    if is_table:
        return MLP(stack([problem.context_size, *hidden], problem.arms))
    if problem.item_features is None:
        return MLP(stack([problem.candidate_size, *hidden]))
    if not hidden:
        raise BanditError("The network for click logs needs a hidden layer; see the presets in replay/.")
    (items, features), size = problem.item_features.shape, options.embedding
    user, layers = make.default(problem.context_size, size), stack([2 * size + features, *hidden])
    components = problem.context_components if options.components == "covariance" else problem.correlation_components
    if options.start == "neutral" and components is not None:
        # Clicks are too few to find the kinds of user by themselves; the users' features already show them.
        components = components[:size]
        user.weight[:, : len(components)] = components.to(device) / size**0.5
    return EmbeddingMLP(
        user,
        make.constant(0, items, size) if options.start == "neutral" else make.normal(1, items, size),
        layers,
        problem.item_features.to(device, dtype),
        make.constant(0, items, size + 1) if options.item_heads else None,
    )


def _has_kernels(network: Network) -> bool:
    return type(network) is EmbeddingMLP and network.weights[0].is_cpu


def _explorer(settings: Algorithm, network: Network, lam: float, nu: float) -> explorers.Explorer:
    options, seeds, device = settings.explorer, len(network.weights[0]), network.weights[0].device
    if options.class_path is not None:
        return instantiate(options.class_path, explorers.Explorer, options.init_args)
    match options.rule:
        case "greedy":
            return explorers.Explorer()
        case "epsilon":
            return explorers.EpsilonGreedy(options.epsilon)
        case "squarecb":
            return explorers.SquareCB(options.greed, LOSSES[settings.loss], seeds, device)
        case "dropout":
            return explorers.DropoutExplorer(options.dropout, options.passes)
    layers = choose_layers(network.layer_names, options.layers)
    precision = make_precision(options.precision, network.feature_shapes(layers), lam, seeds, device)
    return explorers.PosteriorExplorer(layers, precision, nu, options.rule)


def _refit(settings: Algorithm, network: Network, lam: float, seeds: Sequence[int]) -> Refit | None:
    if settings.refit.solver == "off":
        return None
    if settings.refit.solver == "ridge":
        assert isinstance(network, MLP)
        return RidgeRefit(network, lam)
    dropout = settings.explorer.dropout if settings.explorer.rule == "dropout" else 0.0
    kind = CompiledRefit if _has_kernels(network) else GradientRefit
    return kind(network, LOSSES[settings.loss], lam, settings.refit, seeds, dropout)
