"""The settings that define an algorithm: a network, a rule for exploring and a way to refit."""

from collections.abc import Callable, Collection
from functools import reduce
from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from lightning_bandits.config.class_paths import is_built_in
from lightning_bandits.config.files import Tree, flatten, load_layers, merge
from lightning_bandits.config.presets import (
    belies_name,
    is_preset,
    overlay,
    preset_changes,
    preset_file,
    preset_values,
)
from lightning_bandits.config.settings import Arguments, Count, Settings, Whole
from lightning_bandits.errors import BanditError

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]

FOR_CLICK_LOGS = ("network.embedding", "network.components")
FOR_BUILT_IN_NETWORKS = ("network.kind", "network.hidden", "network.item_heads", *FOR_CLICK_LOGS)

_MODIFIED = "modified "
_POSTERIOR_RULES = ("thompson", "ucb")
_RULES_THAT_READ = {
    "relative_nu": _POSTERIOR_RULES,
    "tau": _POSTERIOR_RULES,
    "explorer.scale_by_lambda": _POSTERIOR_RULES,
    "explorer.layers": _POSTERIOR_RULES,
    "explorer.precision": _POSTERIOR_RULES,
    "explorer.discount": (*_POSTERIOR_RULES, "squarecb"),
    "explorer.timing": (*_POSTERIOR_RULES, "squarecb"),
    "explorer.dropout": ("dropout",),
    "explorer.passes": ("dropout",),
    "explorer.epsilon": ("epsilon",),
    "explorer.greed": ("squarecb",),
}
_OF_BUILT_IN_RULES = [
    f"explorer.{name}" for name in ("layers", "precision", "epsilon", "greed", "passes")
]
_OF_BUILT_IN_STEPS = [
    f"refit.{name}"
    for name in ("optimizer", "rate", "pretrained_rate", "rate_over_width", "decay_steps")
]
_READ_BY_ANY_SOLVER = ("refit.solver", "refit.window", "refit.class_path")


class NetworkSettings(Settings):
    """The network f(x; w). Each field's docstring is also its `--help`."""

    kind: Literal["auto", "blocks", "proof"] = "auto"
    """auto fits the data: one output per arm for a table, one per candidate for a stream, and the
    embedding network for a click log. blocks is the paper's network for tables, and proof is the
    network of its proof."""
    hidden: list[Count] = [100]
    """The widths of the hidden layers; [] is a linear model."""
    start: Literal["neutral", "torch"] = "neutral"
    """neutral starts every candidate at the same expected reward, and a click log's user projection
    at the principal components of its initial set; a last layer that is trained stays as it is.
    torch is PyTorch's initialisation, or your own network's."""
    components: Literal["covariance", "correlation"] = "covariance"
    """Click logs: which principal components those are. correlation finds features that go
    together, where covariance also favours those that are merely common."""
    embedding: Count = 6
    """Click logs: the size of the projected user and of an item's embedding."""
    item_heads: bool = False
    """Click logs: give each item its own weights in the last layer, whose uncertainty shows that it
    is new."""
    class_path: str | None = None
    """Your own nn.Module, as package.module.Class, in place of a built-in network."""
    init_args: Arguments = {}
    """Its arguments."""
    head: str | None = None
    """The name of its last Linear, if that is ambiguous."""


class ExplorerSettings(Settings):
    """The rule for choosing, and its Z."""

    rule: Literal["thompson", "ucb", "greedy", "epsilon", "squarecb", "dropout"] = "thompson"
    """How a candidate is chosen."""
    layers: Annotated[Count | list[str] | str, Field(union_mode="left_to_right")] = 1
    """Whose gradient is the feature map: the last N layers, all, a name or a list of names."""
    precision: Literal["auto", "full", "diagonal", "scalar", "counts"] = "auto"
    """The form of Z. auto is full up to 2^20 entries a seed, and diagonal above. counts is scalar
    with one number for each arm or item that has weights of its own."""
    timing: Literal["after", "before", "rebuild"] = "after"
    """Z is updated after the refit or before it, or is rebuilt from the history after each
    refit."""
    discount: Fraction = 1.0
    """The share of Z, above its prior, that is kept at each update."""
    scale_by_lambda: bool = False
    """Multiply the variance by lambda, as the paper's code does."""
    epsilon: Annotated[float, Field(ge=0, le=1)] = 0.02
    """For the rule epsilon: how often the choice is uniformly random."""
    greed: Positive = 10.0
    """For the rule squarecb: its gamma is this times the root of the number of rounds."""
    dropout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """For the rule dropout: the rate, both in scoring and in refits."""
    passes: Count = 3
    """For the rule dropout: how many forward passes are averaged."""
    floor: NonNegative | None = None
    """With nu auto and rewards of more than two values: by round t, each of K arms is played this
    times sqrt(t) / K times. By default 5, and 0 for the rule greedy."""
    class_path: str | None = None
    """Your own Explorer, as package.module.Class, in place of a rule."""
    init_args: Arguments = {}
    """Its arguments."""

    @model_validator(mode="after")
    def _fill_in_floor(self) -> Self:
        if self.floor is None:
            # The model is frozen, and a validator may not return a copy.
            vars(self)["floor"] = 0.0 if self.rule == "greedy" and not self.class_path else 5.0
        return self


class RefitSettings(Settings):
    """How the weights are refitted to the history."""

    solver: Literal["gradient", "ridge", "off"] = "gradient"
    """ridge is the exact solution for a linear model; off leaves the weights alone."""
    batches: Literal["sample", "pass", "full"] = "sample"
    """sample takes random rows of the history, with a fresh one among them. pass goes through the
    history in order. full takes all of it in every step."""
    steps: Count = 1
    """Steps per fresh row (sample), passes per refit (pass) or steps per refit (full)."""
    batch_size: Count = 64
    """Rows per step."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """Adam has the betas 0.9 and 0.99."""
    rate: Positive = 0.006
    """The learning rate."""
    pretrained_rate: NonNegative | None = None
    """Adam's rate for those layers of your own network, below the last, that come trained. By
    default 0.1 over the root of their number of weights: 2e-5 for 25 million."""
    mixing: NonNegative = 0.35
    """With the softmax loss: each training row has this much of another row added to it."""
    cautious_lambda: Positive = 4.0
    """With the softmax loss: the lambda of the second network, which takes one step."""
    rate_over_width: bool = False
    """Divide the rate by the width m, as the network of the proof needs: its output grows with
    sqrt(m)."""
    decay_steps: Count | None = 1000
    """The rate is divided by sqrt(1 + steps / this). null keeps it constant."""
    average: Fraction | None = 0.01
    """Choose with a moving average of the weights, which moves by max(this, 30 / steps). null keeps
    no average."""
    anchor: Literal["start", "zero"] = "start"
    """What the penalty pulls the weights towards: w_1, or zero as in the paper's code."""
    penalty: NonNegative = 1.0
    """The penalty's weight, as a multiple of lambda."""
    restart: bool = False
    """Begin each refit from w_1, not from the previous weights."""
    newton_steps: Whole = 0
    """With network.item_heads: steps of Newton's method on those weights, at the end of each
    refit."""
    window: Count | None = None
    """Train on only this many of the newest rows. Replay's window is its initial set."""
    class_path: str | None = None
    """Your own Refit in place of a solver, or a torch.optim.Optimizer for its steps, as
    package.module.Class."""
    init_args: Arguments = {}
    """Its arguments."""


def _custom_class_paths(*groups: NetworkSettings | ExplorerSettings | RefitSettings) -> list[str]:
    paths = [group.class_path for group in groups]
    return [path for path in paths if path and not is_built_in(path)]


def _as_tree(arguments: dict[str, Any]) -> Tree:
    """Return a constructor's arguments as a config would have them."""
    tree = {}
    for key, value in arguments.items():
        given = value.model_dump(exclude_unset=True) if isinstance(value, Settings) else value
        tree["lambda" if key == "lam" else key] = given
    return tree


class Algorithm(Settings):
    """A network, a rule for exploring and a way to refit. The defaults are those of `plugts.yaml`.

    Args:
        algorithm: The name to report. A preset's name also brings that preset's settings.
        loss: "squared", "logistic" for rewards between 0 and 1, or "softmax" where one arm pays.
        lam: The prior precision, and the weight of the pull towards w_1. It is `lambda` in YAML.
        nu: The factor on a score's variance, or "auto" to learn the rewards' scale.
        relative_nu: With nu "auto", its value on the learned scale.
        gamma: The paper's other way to give lambda.
        tau: The paper's other way to give nu.
        network: A `NetworkSettings`, or a dict of its fields.
        explorer: An `ExplorerSettings`, or a dict of its fields.
        refit: A `RefitSettings`, or a dict of its fields.

    Examples:
        >>> Algorithm(nu=0.01, network={"hidden": [64]})
        >>> Algorithm.preset("linucb", lam=3)
    """

    algorithm: str = "plugts"
    """The name to report. A preset's name, such as linucb, plays that preset. An explorer or refit
    of your own replaces such a name with that of its class."""
    loss: Literal["squared", "logistic", "softmax"] = "squared"
    """logistic is for rewards between 0 and 1; scores are then drawn on the logit. softmax is for
    a table in which exactly one arm pays."""
    lam: Positive = Field(default=1.0, alias="lambda")
    """The prior precision, and the weight of the penalty towards w_1."""
    nu: Annotated[NonNegative | Literal["auto"], Field(union_mode="left_to_right")] = "auto"
    """A score's variance is nu phi' Z^-1 phi. auto learns the rewards' scale as they come, for the
    refit and the prior too. A number is in the rewards' own units, and leaves them as they are."""
    relative_nu: NonNegative = 0.003
    """With nu auto: its value in the learned units, in which a low reward is 0 and a high one 1."""
    gamma: Positive | None = None
    """The paper's other spelling, used in place of lambda: lambda = gamma m, for width m."""
    tau: NonNegative | None = None
    """Used in place of nu: nu = tau^2 lambda / m."""
    network: NetworkSettings = NetworkSettings()
    explorer: ExplorerSettings = ExplorerSettings()
    refit: RefitSettings = RefitSettings()

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return a preset's algorithm.

        Args:
            name: Such as "linucb" or "paper/plugts", or the path of a config.
            **changes: Any of the constructor's arguments. A dict changes only the keys that it has.
        """
        config = reduce(overlay, load_layers(preset_file(name)))
        if "algorithms" in config:
            raise BanditError(f"{name} is a comparison, not one algorithm.")
        return cls.read(overlay(cls._own_part(config), _as_tree(changes)))

    @classmethod
    def _own_part(cls, config: Tree) -> Tree:
        """Return what this class reads of a config. A preset also has a run's settings."""
        names = {field.alias or name for name, field in cls.model_fields.items()}
        return {key: value for key, value in config.items() if key in names}

    def why_unread(self, key: str) -> str | None:
        """Return why a setting, by its dotted key, surely has no effect. None means that it may."""
        group, _, name = key.partition(".")
        if name in ("init_args", "head") and getattr(self, group).class_path is None:
            return f"it needs {group}.class_path"
        if key == "lambda" and self.gamma is not None:
            return "gamma takes its place"
        if key == "nu" and self.tau is not None:
            return "tau takes its place"
        if key == "relative_nu" and (self.nu != "auto" or self.tau is not None):
            return "it is for nu auto"
        if key == "explorer.floor" and not self.learns_scale:
            return "it is for nu auto with the squared loss"
        if key == "refit.pretrained_rate" and self.refit.optimizer != "adam":
            return "it is for the optimizer adam"
        if key in ("refit.mixing", "refit.cautious_lambda") and self.loss != "softmax":
            return "it is for the softmax loss"
        if key in _OF_BUILT_IN_STEPS and str(self.refit.class_path).startswith("torch.optim."):
            return "that optimiser takes refit.init_args"
        if key in _OF_BUILT_IN_RULES and is_built_in(str(self.explorer.class_path)):
            return f"it is not for {self.explorer.class_path}"
        if self.explorer.class_path or self.refit.class_path:
            # They are given all the settings.
            return None

        rule = self.explorer.rule
        if rule not in _RULES_THAT_READ.get(key, [rule]):
            return f"it is not for explorer.rule {rule}"
        if group == "refit" and key not in _READ_BY_ANY_SOLVER and self.refit.solver != "gradient":
            return f"it is not for refit.solver {self.refit.solver}"
        if key == "refit.batch_size" and self.refit.batches == "full":
            return "refit.batches is full"
        return None

    def why_arms_are_unread(self) -> str | None:
        """Return why the network makes no use of a table's described arms, if it makes none."""
        if self.loss == "softmax" or self.refit.solver == "ridge" or self.network.kind != "auto":
            return f"{self.algorithm} has a separate model for each arm"
        return None

    def refuse_unread(self, asked: Collection[str] = ()) -> None:
        """Refuse a setting that was changed and has no effect.

        A preset has settings that some changes make idle, so a value from a preset passes.

        Args:
            asked: The dotted keys that are known not to come from a preset, such as the flags.
        """
        self.refuse_changes(self.why_unread, asked)

    def refuse_changes(
        self, why_unread: Callable[[str], str | None], asked: Collection[str] = ()
    ) -> None:
        """Do what `refuse_unread` does, with the reasons that this function gives for a key."""
        values = flatten(self.model_dump())
        defaults = flatten(self.model_construct().model_dump())
        for key, default in defaults.items():
            reason = why_unread(key) if values.get(key, default) != default else None
            if reason is None or (key == "explorer.floor" and not values[key]):
                continue
            if key in asked or not self._may_be_inherited(key, values[key]):
                raise BanditError(f"{key} would have no effect: {reason}.")

    def _may_be_inherited(self, key: str, value: Any) -> bool:
        field = self.keys()[key]
        reader: TypeAdapter[Any] = TypeAdapter(field.rebuild_annotation())
        return value in map(reader.validate_python, preset_values(key))

    def lambda_and_nu(self, width: int) -> tuple[float, float]:
        """Return the lambda and the nu that a network of this width is played with."""
        lam = self.lam if self.gamma is None else self.gamma * width
        if self.tau is not None:
            nu = self.tau**2 * lam / width
        elif self.nu == "auto":
            nu = self.relative_nu
        else:
            nu = self.nu
        if self.explorer.scale_by_lambda:
            nu *= lam
        return lam, nu

    @property
    def learns_scale(self) -> bool:
        """Whether the rewards' scale is learned. The logistic loss has a scale already."""
        return self.nu == "auto" and self.tau is None and self.loss == "squared"

    @property
    def class_paths(self) -> list[str]:
        """The user's classes that these settings name. Building the algorithm imports them."""
        return _custom_class_paths(self.network, self.explorer, self.refit)

    def algorithm_dict(self) -> dict[str, Any]:
        """Return these settings as plain values, without any that a subclass adds."""
        return self.model_dump(mode="json", include=set(Algorithm.model_fields))

    def named_after(self, *parts: str) -> Self:
        """Return the settings named after a user's own parts, unless the user has named them."""
        if not parts or not is_preset(self.algorithm.removeprefix(_MODIFIED)):
            return self
        return self.model_copy(update={"algorithm": "+".join(parts)})

    @model_validator(mode="before")
    @classmethod
    def _start_from_named_preset(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not is_preset(given.get("algorithm")):
            return given
        return merge(cls._own_part(preset_changes(given["algorithm"])), _as_tree(given))

    @model_validator(mode="after")
    def _keep_name_true(self) -> Self:
        paths = _custom_class_paths(self.explorer, self.refit)
        classes = [path.rpartition(".")[2] for path in paths]
        vars(self)["algorithm"] = self.named_after(*classes).algorithm
        if belies_name(self.algorithm_dict()):
            vars(self)["algorithm"] = _MODIFIED + self.algorithm
        return self

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        network = self.network
        refit = self.refit
        is_built_in_network = network.class_path is None
        is_linear = is_built_in_network and network.kind == "auto" and not network.hidden
        if refit.solver == "ridge" and not (
            is_linear and self.loss == "squared" and refit.window is None
        ):
            raise ValueError(
                "refit.solver ridge needs network.hidden [], the squared loss and no window."
            )
        if self.explorer.rule == "dropout" and is_built_in_network and not network.hidden:
            raise ValueError("explorer.rule dropout needs a network with a hidden layer.")
        has_item_heads = is_built_in_network and network.item_heads
        if refit.newton_steps and not (has_item_heads and refit.penalty):
            raise ValueError(
                "refit.newton_steps needs the built-in network.item_heads, and a penalty."
            )
        if network.kind != "auto" and not network.hidden:
            raise ValueError(f"network.kind {network.kind} needs a hidden layer.")
        if network.kind == "proof" and (len(set(network.hidden)) > 1 or network.hidden[0] % 2):
            raise ValueError("The network of the proof needs hidden layers of one even width.")
        return self
