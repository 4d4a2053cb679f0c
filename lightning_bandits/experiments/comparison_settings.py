"""Everything that `compare` can be told, and the cells that follow from it."""

import itertools
import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from lightning_bandits.config.files import Tree, load_config, merge, nested
from lightning_bandits.config.settings import Count, Settings, Whole
from lightning_bandits.errors import BanditError
from lightning_bandits.experiments.settings import RunSettings, UserPath

_NULL_IS_EMPTY = BeforeValidator(lambda value: {} if value is None else value)
Grid = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], _NULL_IS_EMPTY]


class TuningSettings(Settings):
    grid: Grid = {}
    """The values to try for each setting, such as {lambda: [1, 0.1], nu: [1e-3, 1e-4]}. --tuning null: no tuning."""
    grids: Annotated[dict[str, Grid], _NULL_IS_EMPTY] = {}
    """An algorithm's own grid, in place of the common one."""
    rounds: Count = 1000
    """Rounds of a tuning run."""
    seed: Whole = 1000
    """The first tuning seed. None of them may be a reported one."""
    seeds: Count = 4
    """How many seeds tune."""
    data: Tree = {}
    """What differs in the data that is tuned on, such as another log's path."""


class CompareSettings(Settings):
    """Run algorithms x data sets x seeds, and write a table and plots. Run it again to go on where it stopped."""

    name: str = "comparison"
    """The title, and the default folder under runs/."""
    algorithms: Annotated[dict[str, str | Tree | None], Field(min_length=1)]
    """By name: a preset or a path from the working folder, or settings that may `extends` one. null drops an entry."""
    datasets: Annotated[dict[str, Tree | None], Field(min_length=1)]
    """By name: the settings that choose the data, as in {data: {name: statlog}}. null drops an entry."""
    baseline: str | None = None
    """The algorithm that the others are compared with, seed by seed."""
    published: dict[str, dict[str, str]] = {}
    """Figures to show beside the measured ones, by data set and algorithm."""
    note: str = ""
    """A remark to print under the table."""
    tuning: TuningSettings = TuningSettings()
    rounds: Count | None = None
    """As for train."""
    seed: Whole = 0
    """The first seed."""
    seeds: Count = 8
    """Every cell plays the same seeds, and so the same rounds."""
    data: Tree = {}
    """Options of train's --data for every cell, such as --data.dir."""
    wandb: Tree = {}
    """Options of train's --wandb. Each cell is one W&B run."""
    trainer: Tree = {}
    """Options of the Trainer. Several devices divide the cells."""
    output_dir: UserPath | None = None
    """The comparison's folder. Finished cells in it are kept."""

    _no_tuning = field_validator("tuning", mode="before")(lambda value: {} if value is None else value)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name in (*self.tuning.grids, *filter(None, [self.baseline])):
            if name not in self.algorithms:
                raise ValueError(f"{name!r} is not among the algorithms: {', '.join(self.algorithms)}.")
        for entries in (self.algorithms, self.datasets):
            kept = {slug(name): name for name, entry in entries.items() if entry is not None}
            for name, entry in entries.items():
                if entry is None and slug(name) in kept:
                    raise ValueError(f"There is no {name!r} to drop. Did you mean {kept[slug(name)]!r}?")
        tuning = self.tuning
        overlap = tuning.seed < self.seed + self.seeds and self.seed < tuning.seed + tuning.seeds
        if overlap and (tuning.grid or tuning.grids):
            raise ValueError("The tuning seeds overlap the reported ones. Change tuning.seed.")
        return self


@dataclass(frozen=True)
class Cell:
    dataset: str
    algorithm: str
    tree: Tree
    candidates: list[Tree]
    """The grid's points, by dotted key."""

    @property
    def label(self) -> str:
        return f"{self.algorithm} on {self.dataset}"

    @property
    def slug(self) -> str:
        return f"{slug(self.dataset)}--{slug(self.algorithm)}"

    def settings(self, point: Tree | None = None, changes: Tree | None = None) -> RunSettings:
        tree = merge(self.tree, changes or {})
        for key, value in (point or {}).items():
            # The paper's other spelling would win over a tuned value.
            tree = merge(tree, nested(key, value) | {"lambda": {"gamma": None}, "nu": {"tau": None}}.get(key, {}))
        try:
            return RunSettings.read(tree)
        except BanditError as error:
            raise BanditError(f"{self.label}: {error}") from error


def slug(name: str) -> str:
    return re.sub(r"[^\w+]+", "-", name.lower()).strip("-")[:80] or "unnamed"


def plan_cells(settings: CompareSettings) -> list[Cell]:
    """The cells by data set, each checked before any of them runs."""
    shared = {"seed": settings.seed, "seeds": settings.seeds, "data": settings.data, "wandb": settings.wandb}
    shared |= {"rounds": settings.rounds} if settings.rounds else {}
    cells = []
    for (dataset, data), (algorithm, entry) in itertools.product(
        settings.datasets.items(), settings.algorithms.items()
    ):
        if data is None or entry is None:
            continue
        own = {"extends": entry} if isinstance(entry, str) else dict(entry)
        parents: Any = own.pop("extends", [])
        layers = [load_config(str(name)) for name in (parents if isinstance(parents, list) else [parents])]
        tree: Tree = {"wandb": {"group": f"{algorithm} on {dataset}", "tags": [settings.name]}}
        for layer in (*layers, own, data, shared, {"algorithm": algorithm}):
            tree = merge(tree, layer)
        grid = settings.tuning.grids.get(algorithm, settings.tuning.grid)
        points = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
        cells.append(Cell(dataset, algorithm, tree, points if grid else []))
        for point in points:
            cells[-1].settings(point)
    if not cells:
        raise BanditError("There is nothing to compare: every algorithm or every data set is null.")
    if len({cell.slug for cell in cells}) < len(cells):
        raise BanditError("Two algorithms or two data sets have names that differ only in case or punctuation.")
    return cells
