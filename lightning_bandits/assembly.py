"""Building a network, a reward model, a posterior or a whole agent from an algorithm's settings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch.optim import Optimizer

from lightning_bandits import explorers
from lightning_bandits.algorithm import FOR_BUILT_IN_NETWORKS, Algorithm, NetworkSettings
from lightning_bandits.config.class_paths import construct, find_class, instantiate, name_of
from lightning_bandits.core.agent import Agent
from lightning_bandits.core.contracts import Brief, Explorer, Kernel, Network, Refit
from lightning_bandits.core.history import History
from lightning_bandits.core.losses import LOSSES
from lightning_bandits.core.networks.described import DescribedArmsMLP
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.core.networks.layers import Initialiser, Layer
from lightning_bandits.core.networks.mlp import MLP, BlockMLP
from lightning_bandits.core.networks.softmax import SoftmaxMixture, SoftmaxMLP
from lightning_bandits.core.posterior import ForcedExploration, Posterior
from lightning_bandits.core.randomness import Randomness
from lightning_bandits.core.refit.exact import NoRefit, RidgeRefit
from lightning_bandits.core.refit.gradient import GradientRefit, OptimizerRefit
from lightning_bandits.core.refit.mixture import MixtureRefit
from lightning_bandits.core.reward_model import RewardModel, RewardScale
from lightning_bandits.core.types import ALONE, Problem, Team
from lightning_bandits.core.wrapped.network import OwnNetwork, configured_network
from lightning_bandits.errors import BanditError
from lightning_bandits.kernels import pick_kernel

OwnRefit = Optimizer | Callable[..., Optimizer]
"""A `Refit`, a torch optimiser for the gradient steps, or a function that makes an optimiser."""


@dataclass(frozen=True)
class CustomParts:
    """The parts that a user gave as objects, in place of those that the settings describe."""

    network: OwnNetwork | None
    explorer: Explorer | None
    refit: OwnRefit | None

    @classmethod
    def read(
        cls,
        network: OwnNetwork | None,
        explorer: Explorer | None,
        refit: OwnRefit | None,
        optimizer: OwnRefit | None,
    ) -> Self:
        """Check these arguments of `BanditModule`."""
        if refit is not None and optimizer is not None:
            raise BanditError(
                "A refit of your own takes its own steps, so pass either it or an optimizer."
            )
        if not isinstance(explorer, Explorer | None):
            raise BanditError(f"explorer must be an instance of Explorer, but is {explorer!r}.")
        return cls(network, explorer, refit or optimizer)

    def names(self) -> dict[str, str]:
        parts = {"network": self.network, "explorer": self.explorer, "refit": self.refit}
        return {part: name_of(given) for part, given in parts.items() if given is not None}

    def learning_rule_names(self) -> list[str]:
        """Return the explorer's and the refit's names, which make the run another algorithm."""
        return [name for part, name in self.names().items() if part != "network"]

    def refuse_replaced_settings(self, settings: Algorithm) -> None:
        """Refuse a setting that describes a network, where the user's own takes its place."""
        # A `Network` class, unlike a plain module, may ask for the settings.
        reads_settings = isinstance(self.network, type) and issubclass(self.network, Network)
        if self.network is None or reads_settings:
            return
        reason = f"your network, {name_of(self.network)}, takes the place of the settings' one"
        replaced = (*FOR_BUILT_IN_NETWORKS, "network.class_path")
        settings.refuse_changes(dict.fromkeys(replaced, reason).get)


def build_agent(
    settings: Algorithm,
    network: Network,
    seeds: Sequence[int],
    history: History | None = None,
    team: Team = ALONE,
    *,
    explorer: Explorer | None = None,
    refit: OwnRefit | None = None,
    kernel: Kernel | None = None,
) -> Agent:
    """Build the agent that the settings describe, for a loop without Lightning.

    Args:
        settings: The algorithm.
        network: What `build_network` made from the same settings and seeds.
        seeds: The seeds that play side by side.
        history: The training set. By default it is empty, with the settings' window.
        team: The processes that share the agent.
        explorer: Your own rule, in place of the settings'.
        refit: Your own refit or optimiser, in place of the settings'.
        kernel: By default the one that suits the network. `Kernel()` keeps all arithmetic in torch.
    """
    reward_model = build_reward_model(settings, network, seeds, history, team, refit, kernel)
    return Agent(reward_model, build_posterior(reward_model, explorer))


def build_reward_model(
    settings: Algorithm,
    network: Network,
    seeds: Sequence[int],
    history: History | None = None,
    team: Team = ALONE,
    refit: OwnRefit | None = None,
    kernel: Kernel | None = None,
) -> RewardModel:
    """Build the half of an agent that learns rewards. The arguments are `build_agent`'s."""
    if history is None:
        history = History(settings.refit.window)
    if kernel is None:
        kernel = pick_kernel(network, has_full_batches=settings.refit.batches == "full")
    lam, nu = settings.lambda_and_nu(network.width)
    brief = Brief(network, list(seeds), lam, nu, LOSSES[settings.loss], history, settings)
    scale = None
    if settings.learns_scale:
        scale = RewardScale(len(seeds), history.window, network.weights[0].device)
    return RewardModel(brief, _build_refit(brief, refit, kernel), scale, team, kernel)


def build_posterior(reward_model: RewardModel, explorer: Explorer | None = None) -> Posterior:
    """Build the half of an agent that chooses, with Z at its prior.

    Args:
        reward_model: The other half, which knows the settings and the shape of phi.
        explorer: Your own rule, in place of the settings'.
    """
    brief = reward_model.brief
    options = brief.settings.explorer
    if explorer is None:
        explorer = _build_explorer(brief)
    explorer.setup(brief)

    forced = None
    if reward_model.scale is not None and brief.problem.is_table and options.floor:
        forced = ForcedExploration(options.floor, brief.problem, reward_model.scale)
    random = Randomness(brief.seeds, "select", brief.network.weights[0].device)
    return Posterior(reward_model, explorer, random, options.timing, options.discount, forced)


def build_network(
    settings: Algorithm,
    problem: Problem,
    seeds: Sequence[int],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    own: OwnNetwork | None = None,
) -> Network:
    """Build the network that the settings describe, with weights for each seed.

    Args:
        settings: The algorithm.
        problem: The data's sizes, from its environment.
        seeds: The seeds that play side by side. Each decides its own starting weights.
        device: Where the weights are.
        dtype: Their type.
        own: Your own module, or a class that each seed builds, in place of the settings' network.
    """
    if settings.loss == "logistic" and problem.unit_rewards is False:
        raise BanditError(
            "The logistic loss needs rewards between 0 and 1. Set --loss squared for this data."
        )
    if settings.loss == "softmax":
        _check_softmax_suits(settings, problem, own)
    if settings.learns_scale:
        # On the learned scale, start as if exactly one arm paid a high reward.
        problem = replace(problem, typical_reward=1 / problem.arms)

    device = torch.device(device)
    if isinstance(own, Network):
        network = own.to(device, dtype)
    elif own is not None or settings.network.class_path is not None:
        network = configured_network(settings, problem, seeds, device, dtype, own)
    else:
        network = _built_in_network(settings, problem, Initialiser(seeds, device, dtype))
    network.problem = problem
    return network


def _built_in_network(settings: Algorithm, problem: Problem, make: Initialiser) -> Network:
    options = settings.network
    _check_network_suits(options, problem)
    hidden = options.hidden
    typical_output = LOSSES[settings.loss].output_for(problem.typical_reward)

    def stack(sizes: list[int], outputs: int = 1) -> list[Layer]:
        """Return hidden layers between these sizes, and a last layer with so many outputs."""
        layers = [make.default(inputs, width) for inputs, width in pairwise(sizes)]
        if options.start == "neutral":
            return [*layers, make.neutral(sizes[-1], typical_output, outputs)]
        last = make.default(sizes[-1], outputs)
        return [*layers, Layer(last.weight, last.bias, blocks=outputs)]

    if options.kind == "proof":
        first = make.mirrored(2 * problem.context_size, hidden[0], problem.arms)
        later = [make.mirrored(inputs, width) for inputs, width in pairwise(hidden)]
        return BlockMLP([first, *later, make.cancelling(hidden[-1])], mirrored=True)
    if options.kind == "blocks":
        first = make.default(problem.context_size, hidden[0], problem.arms)
        return BlockMLP([first, *stack(hidden)])
    sizes = [problem.sizes["features"], *hidden]
    if settings.loss == "softmax":
        mixing = settings.refit.mixing
        return SoftmaxMixture([SoftmaxMLP(stack(sizes, problem.arms), mixing) for _ in range(2)])
    if problem.arm_features is not None and settings.why_arms_are_unread() is None:
        layers = stack(sizes, problem.arms)
        return DescribedArmsMLP(layers, problem.arm_features.to(layers[0].weight))
    if problem.is_table:
        return MLP(stack(sizes, problem.arms))
    if problem.item_features is None:
        return MLP(stack(sizes))

    items, features = problem.item_features.shape
    size = options.embedding
    user = make.default(problem.context_size, size)
    layers = stack([2 * size + features, *hidden])
    if options.start == "neutral":
        _start_at_principal_components(user, options, problem)
        embedding = make.constant(0, items, size)
    else:
        embedding = make.normal(1, items, size)
    item_heads = make.constant(0, items, size + 1) if options.item_heads else None
    return EmbeddingMLP(user, embedding, layers, problem.item_features.to(embedding), item_heads)


def _check_softmax_suits(settings: Algorithm, problem: Problem, own: OwnNetwork | None) -> None:
    if not problem.one_right_arm:
        raise BanditError(
            "The softmax loss assumes that exactly one arm pays, as in a table of classes. "
            "Play this data with plugts.yaml."
        )
    if own is not None or settings.network.class_path or settings.network.kind != "auto":
        raise BanditError("The softmax loss needs the built-in network, of the kind auto.")


def _check_network_suits(options: NetworkSettings, problem: Problem) -> None:
    example = problem.example
    if example is not None and (isinstance(example, dict) or not example.is_floating_point()):
        raise BanditError(
            "A dict or whole numbers as input need a network of your own: "
            "BanditModule(network=...)."
        )
    if options.kind != "auto" and not problem.is_table:
        raise BanditError(f"network.kind {options.kind} is for labelled tables only.")
    if options.item_heads and not problem.is_replay:
        raise BanditError("network.item_heads is for click logs only.")
    if problem.is_replay and not options.hidden:
        raise BanditError(
            "The network for click logs needs a hidden layer; see the presets in replay/."
        )


def _start_at_principal_components(user: Layer, options: NetworkSettings, problem: Problem) -> None:
    """Clicks are too few to reveal the kinds of user, but the users' features already show them."""
    if options.components == "covariance":
        components = problem.context_components
    else:
        components = problem.correlation_components
    if components is not None:
        strongest = components[: options.embedding].to(user.weight.device)
        user.weight[:, : len(strongest)] = strongest / options.embedding**0.5


def _build_explorer(brief: Brief) -> Explorer:
    options = brief.settings.explorer
    network = brief.network
    seeds = len(brief.seeds)
    device = network.weights[0].device
    if options.class_path is not None:
        return instantiate(options.class_path, Explorer, options.init_args)
    match options.rule:
        case "greedy":
            return Explorer()
        case "epsilon":
            return explorers.EpsilonGreedy(options.epsilon)
        case "squarecb":
            return explorers.SquareCB(options.greed, brief.loss, seeds, device)
        case "dropout":
            return explorers.DropoutExplorer(options.dropout, options.passes)
    return explorers.PosteriorExplorer()


def _build_refit(brief: Brief, own: Any, kernel: Kernel) -> Refit:
    options = brief.settings.refit
    network = brief.network
    if isinstance(network, SoftmaxMixture) and (own is not None or options.class_path):
        raise BanditError("The softmax loss has its own refit, and takes no other.")
    if own is None and options.class_path is not None:
        named = find_class(options.class_path, Optimizer)
        if issubclass(named, Refit):
            own = construct(named, options.init_args)
        else:
            own = partial(named, **options.init_args)
    if isinstance(own, type) and issubclass(own, Refit):
        own = construct(own, {})
    if isinstance(own, Refit):
        own.setup(brief)
        return own

    if own is not None and options.solver != "gradient":
        raise BanditError(
            f"An optimiser of your own takes gradient steps, but refit.solver is {options.solver}."
        )
    if options.solver == "off":
        return NoRefit(network)
    if options.solver == "ridge":
        if not isinstance(network, MLP):
            raise BanditError("refit.solver ridge needs the built-in linear network.")
        return RidgeRefit(network, brief.lam)

    explorer = brief.settings.explorer
    dropout = explorer.dropout if explorer.rule == "dropout" else 0.0
    if isinstance(network, SoftmaxMixture):
        return MixtureRefit(brief, dropout, kernel)
    arguments = (network, brief.loss, brief.lam, options, brief.seeds, dropout, kernel)
    return GradientRefit(*arguments) if own is None else OptimizerRefit(own, *arguments)
