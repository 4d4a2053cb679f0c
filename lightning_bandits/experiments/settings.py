"""Everything that `train` can be told."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lightning_bandits.algorithm import (
    FOR_BUILT_IN_NETWORKS,
    FOR_CLICK_LOGS,
    Algorithm,
    NonNegative,
    Positive,
)
from lightning_bandits.config.class_paths import find_class
from lightning_bandits.config.settings import Arguments, Count, Settings, Source, UserPath, Whole
from lightning_bandits.io.limits import MAX_ARMS, MAX_COLUMNS
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.tables.named import BUNDLED
from lightning_bandits.tables.source import TableFormat

_SPHERES = ("linear", "quadratic", "cosine")
_READING = set(TableFormat.model_fields)
_TABLE = {
    "name",
    "text_model",
    "preprocessing",
    "holdout",
    "play_holdout",
    "ignore",
    "max_levels",
    "arm_table",
    "warm_start",
}
_TABLE_FILE = {"path", "target", "multilabel", "rewards"}
_REPLAY = {"preprocessing", "partition", "initial"}
_KEYS_READ = {
    "a table": (_TABLE - {"name"}) | _TABLE_FILE | _READING | {"dir"},
    "a named data set": _TABLE | _READING | {"dir"},
    "a bundled data set": _TABLE,
    "a stream of candidates": {"name", "arms", "features", "noise"},
    "the wheel": {"name", "delta", "noise"},
    "drift": {"name", "arms", "features", "noise", "change", "period"},
    "a click log": _REPLAY | {"path", "dir", "warm_start"} | set(LogFormat.model_fields),
    "the synthetic log": _REPLAY | {"events", "log_seed"},
    "a data module of your own": {"class_path", "init_args"},
}
"""For each kind of data, the keys of `DataSettings` that it reads."""
WARM_START_KEYS = {"item", "click", "reward", "cost", "count", "time", "skip_bad_lines"}
"""Beside a table, these say how to read the log of its warm start."""


def _split_at_commas(names: Any) -> Any:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


Names = Annotated[list[str], BeforeValidator(_split_at_commas)]


class DataSettings(LogFormat):
    """Which data a run plays, and how its files are read."""

    kind: Literal["table", "log"] = "table"
    """table plays a labelled table or a synthetic stream; log replays a click log."""
    name: str | None = None
    """A named table: digits (the default), iris, wine, breast_cancer, mnist, mushroom, statlog,
    adult, covertype or magic. Or a synthetic stream: linear, quadratic, cosine, wheel or drift."""
    dir: UserPath | None = None
    """A folder where NAME.csv.gz is looked for before any download, and where a relative path
    starts."""
    path: Source | None = None
    """Your own table; or a click log, as a file, a folder, a glob or a store's URL. It takes the
    place of a name."""
    warm_start: Source | None = None
    """A click log or a store's URL to learn from before the first round. It has the columns of the
    table or of the replayed log, and needs no propensities."""
    target: str | None = None
    """The column with your table's classes."""
    multilabel: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the labels of a target cell that has several, such as "|" or space. Each
    is a right arm."""
    rewards: Names | None = None
    """In place of a target: the columns that hold each arm's reward, as a,b,c or a pattern such
    as Class-*. An empty cell is not on offer."""
    arm_table: UserPath | None = None
    """A table with a row for each arm: its name, and its features or a description."""
    preprocessing: Literal["recipe", "paper"] = "recipe"
    """recipe: one-hot categories, standardised and ranked numbers. paper: integer codes, rows of
    length 1. For a click log, recipe centres and scales the user's features, and paper leaves 0/1
    features alone."""
    holdout: Whole = 0
    """How many of a table's rows are set aside for tuning."""
    play_holdout: bool = False
    """Play the rows that are set aside, not the rest."""
    arms: Annotated[Count, Field(le=MAX_ARMS)] = 10
    """linear, quadratic, cosine and drift: candidates per round."""
    features: Annotated[Count, Field(le=MAX_COLUMNS)] = 10
    """linear, quadratic and cosine: features per candidate. drift: the size of a context."""
    noise: NonNegative | None = None
    """Synthetic streams: the deviation of a reward. By default 0.1, and 0.01 on the wheel."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 0.9
    """wheel: the radius beyond which the large rewards lie."""
    change: Literal["gradual", "sudden"] = "gradual"
    """drift: whether the arms' weights turn towards new ones, or jump to them."""
    period: Count = 2000
    """drift: after so many rounds nothing is left of the earlier weights."""
    partition: Count = 80_000
    """Replay: events between two refits."""
    initial: Count | None = None
    """Replay: the events trained on first, and so the size of the window. By default one
    partition."""
    events: Count = 800_000
    """Replay without a path: the length of the synthetic log."""
    log_seed: Whole = 0
    """Replay without a path: which synthetic log."""
    class_path: str | None = None
    """Your own BanditDataModule or torch Dataset, as package.module.Class."""
    init_args: Arguments = {}
    """Its arguments."""

    @property
    def source(self) -> str:
        """The kind of data that these settings choose, in words."""
        if self.class_path is not None:
            return "a data module of your own"
        if self.kind == "log":
            return "the synthetic log" if self.path is None else "a click log"
        if self.path is not None:
            return "a table"
        name = (self.name or "digits").lower()
        if name in BUNDLED:
            return "a bundled data set"
        if name in _SPHERES:
            return "a stream of candidates"
        return {"wheel": "the wheel", "drift": "drift"}.get(name, "a named data set")

    def why_unread(self, key: str) -> str | None:
        """Return why one of these settings has no effect, or None if it has one."""
        if key == "play_holdout" and not self.holdout:
            return "it needs data.holdout"
        if key == "max_levels" and self.kind == "table" and self.preprocessing == "paper":
            return "the paper's preprocessing keeps every level"
        if key == "kind" and self.class_path is not None:
            return "a data module of your own knows its kind"
        if key in WARM_START_KEYS and self.warm_start is not None:
            return None
        readers = [source for source, keys in _KEYS_READ.items() if key in keys]
        if not readers or self.source in readers:
            return None
        if key == "name" and self.path is not None:
            return "data.path takes its place"
        if key in _TABLE_FILE and self.source.endswith("data set"):
            return "it names a column of your own table, so it needs --data.path too"
        return f"it is for {readers[0]}, not for {self.source}"


class WandbSettings(Settings):
    """What is left unset here follows W&B's own variables and settings files."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto follows WANDB_MODE, `wandb offline` and `wandb disabled`; else it is online if you are
    logged in."""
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


class RunSettings(Algorithm):
    """Play one algorithm on a table, a synthetic stream or a click log."""

    rounds: Count | None = None
    """By default 10,000, or the whole of a click log. A shorter table is played once."""
    seed: Whole = 0
    """The first seed."""
    seeds: Count = 1
    """How many seeds run side by side."""
    delay: Count = 1
    """Feedback comes in groups of this many rounds."""
    dtype: Literal["float32", "float64"] = "float32"
    """The network's. Z is always in float64."""
    threads: Count | None = None
    """CPU threads per process. By default one, unless the network is large enough to use more."""
    share: Literal["auto", "seeds", "learner"] = "auto"
    """What several devices divide: the seeds, or one learner's work. auto is learner for replay."""
    output_dir: UserPath | None = None
    """The run's folder; a number is added if it is taken. By default a new one under runs/."""
    ckpt_path: UserPath | None = None
    """A checkpoint to resume, or to extend to more rounds."""
    checkpoint_every: Count | None = None
    """Rounds between checkpoints. One is always written at the end."""
    checkpoint_seconds: Positive | None = 600
    """Seconds between checkpoints."""
    log_every: Count = 100
    """Rounds between two reports to W&B and the progress bar."""
    data: DataSettings = DataSettings()
    wandb: WandbSettings = WandbSettings()
    trainer: Arguments = {}
    """Any option of Lightning's Trainer, as in --trainer.accelerator cpu --trainer.devices 2."""

    @property
    def seed_list(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    def why_unread(self, key: str) -> str | None:
        group, _, name = key.partition(".")
        if key == "data.arm_table" and self.network.class_path is None:
            return self.data.why_unread(name) or self.why_arms_are_unread()
        if group == "data":
            return self.data.why_unread(name)

        class_path = self.network.class_path
        if key in FOR_BUILT_IN_NETWORKS and class_path is not None:
            arguments = inspect.signature(find_class(class_path, object)).parameters
            if "settings" not in arguments:
                return "it is for the built-in networks. Yours takes network.init_args"
        if key == "refit.pretrained_rate" and class_path is None:
            return "it is for a network of your own"
        if self.data.class_path is None:
            is_log = self.data.kind == "log"
            if key in FOR_CLICK_LOGS and not is_log:
                return "it is for click logs"
            if key == "explorer.floor" and (is_log or self.data.source == "a stream of candidates"):
                return "it is for arms that are the same in every round"
        return super().why_unread(key)

    def _may_be_inherited(self, key: str, value: Any) -> bool:
        # A path or a class path may take the place of the name in a config.
        is_replaced = key == "data.name" and bool(self.data.path or self.data.class_path)
        return is_replaced or super()._may_be_inherited(key, value)
