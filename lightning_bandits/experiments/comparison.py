"""Running a comparison's cells. Each has a folder of its own, so that none can lose another."""

import hashlib
import json
import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_fabric import Fabric

from lightning_bandits.config.files import Tree, merge
from lightning_bandits.datamodules import BanditDataModule
from lightning_bandits.distributed import explaining_lost_ranks
from lightning_bandits.errors import BanditError
from lightning_bandits.experiments.data import data_identity, load_data
from lightning_bandits.experiments.own_code import class_digest, library_digest, traceback_to_show
from lightning_bandits.experiments.plan import Cell, CompareSettings, Parts, plan_cells, slug
from lightning_bandits.experiments.reports import run_folder
from lightning_bandits.experiments.reports.comparison import (
    CellResult,
    log_comparison,
    write_comparison,
)
from lightning_bandits.experiments.run import run
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.experiments.tracking import resolve_mode
from lightning_bandits.experiments.trainer import launch_cells, trainer_options
from lightning_bandits.experiments.tuning import Trial, best_point, data_changes, edges, try_point
from lightning_bandits.experiments.workers import Stopped, count_cores, run_in_processes
from lightning_bandits.io.files import RUNS, write_json
from lightning_bandits.io.text import for_terminal

_log = logging.getLogger(__name__)

_SETTINGS_THAT_CHANGE_NO_RESULT = {
    "wandb",
    "trainer",
    "threads",
    "log_every",
    "checkpoint_every",
    "checkpoint_seconds",
}


def compare(
    settings: CompareSettings,
    data: BanditDataModule | None = None,
    parts: Mapping[str, Parts] | None = None,
    writes_reports: bool = True,
) -> tuple[Path, list[CellResult]] | None:
    """Play the cells that are unfinished, and write the reports.

    Args:
        settings: The comparison.
        data: What every cell plays, in place of the data that its settings describe.
        parts: By algorithm, its parts that are objects.
        writes_reports: Whether the tables and plots are wanted as files.

    Returns:
        The comparison's folder and its cells' results. Ranks above 0 return None.
    """
    cells = plan_cells(settings, parts)
    folder = settings.output_dir or RUNS / slug(settings.name)
    # This finds out now, and not after the first cell, if the folder cannot be written to.
    write_json(folder / ".lightning-bandits", {})
    given = RunSettings.read({"trainer": settings.trainer}).trainer
    fabric, trainer = launch_cells(given)
    wandb_mode = resolve_mode(cells[0].settings().wandb.mode)
    jobs = _count_jobs(settings, given, len(cells), fabric)

    runner = _CellRunner(settings, cells, folder / "cells", trainer, wandb_mode, data)
    if trainer.get("devices") or jobs > 1:
        runner.common_settings["threads"] = 1
    runner.read_code()
    if fabric is None:
        results = run_in_processes(runner.attempt, cells, jobs, stays_here=_is_in_main_module)
    else:
        results = _divide_among_ranks(fabric, runner, cells)
        if not fabric.is_global_zero:
            return None
    if writes_reports:
        write_comparison(folder, settings, results)
        log_comparison(folder, settings, results, wandb_mode)
    return folder, results


def _count_jobs(settings: CompareSettings, trainer: Tree, cells: int, fabric: Fabric | None) -> int:
    """Return how many processes play cells. Those that Lightning starts have no more."""
    if fabric is not None and (settings.jobs or 1) > 1:
        raise BanditError("jobs would have no effect: the devices divide the cells.")
    # Several processes would all take one GPU.
    has_gpu = trainer_options(trainer)["accelerator"] != "cpu" if fabric is None else True
    is_alone = has_gpu or trainer.get("devices")
    return min(cells, settings.jobs or (1 if is_alone else count_cores()))


def _is_in_main_module(cell: Cell) -> bool:
    """Return whether a cell names a script's or a notebook's class, which no worker can import."""
    return "__main__." in repr(cell.tree)


def _divide_among_ranks(
    fabric: Fabric, runner: "_CellRunner", cells: list[Cell]
) -> list[CellResult]:
    """Deal the cells out to the ranks in turn, and return all their results in order."""
    ranks = fabric.world_size
    own_results = [runner.attempt(cell) for cell in cells[fabric.global_rank :: ranks]]
    with explaining_lost_ranks():
        by_rank = [fabric.broadcast(own_results, source) for source in range(ranks)]
    return [by_rank[index % ranks][index // ranks] for index in range(len(cells))]


class _CellRunner:
    """Tunes and plays cells, one data set after another, and skips what is finished."""

    def __init__(
        self,
        comparison: CompareSettings,
        cells: list[Cell],
        folder: Path,
        trainer: Tree,
        wandb_mode: str,
        data: BanditDataModule | None,
    ) -> None:
        self.comparison = comparison
        self.cells = cells
        self.folder = folder
        self.data = data
        self.common_settings: Tree = {"trainer": trainer}
        # "online" in a cell's config.yaml would override `wandb offline` when it is run again.
        if wandb_mode != "online":
            self.common_settings["wandb"] = {"mode": wandb_mode}
        self._dataset = ""
        self._shows_notes = False
        self._loaded: dict[str, BanditDataModule] = {}
        self._class_digests: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A worker loads the data, and reads the code that it imports, for itself.
        return vars(self) | {"_dataset": "", "_loaded": {}, "_class_digests": {}}

    def read_code(self) -> None:
        """Import every class now, so that an edit during the comparison is in none of its cells."""
        for cell in self.cells:
            # A cell whose class cannot be imported fails in its turn.
            with suppress(Exception):
                self._code_digests(cell.settings())

    def attempt(self, cell: Cell) -> CellResult:
        """Play a cell. If it fails, say why and return that as its result."""
        try:
            return self._tune_and_play(cell)
        except Stopped:
            raise
        except Exception as error:
            cause = str(error)
            if not isinstance(error, BanditError):
                cause = f"{type(error).__name__}: {cause}"
            lines = [f"{cell.label} failed: {cause}", *traceback_to_show(error)]
            _log.error("\n".join(for_terminal(line) for line in lines))
            return CellResult(cell.dataset, cell.algorithm, error=cause)

    def _tune_and_play(self, cell: Cell) -> CellResult:
        if cell.dataset != self._dataset:
            self._dataset = cell.dataset
            self._loaded = {}
        first_on_dataset = next(other for other in self.cells if other.dataset == cell.dataset)
        self._shows_notes = cell.algorithm == first_on_dataset.algorithm
        # An object's code has no digest, so its old results may be another's.
        is_forced = self.comparison.forces(cell.algorithm) or bool(cell.parts)

        for_trials: Tree = {}
        for_report: Tree = {}
        if self.comparison.tuning.is_on:
            for_trials, for_report = data_changes(cell, self.comparison.tuning, self._load)
        trials = self._run_trials(cell, merge(for_trials, self.common_settings), is_forced)
        point, sweeps = best_point(cell, trials) if trials else ({}, {})

        settings = cell.settings(point, merge(for_report, self.common_settings))
        folder = self.folder / f"{cell.slug}--{self._digest(settings)}"
        if is_forced and folder.exists():
            shutil.rmtree(folder)
        if (folder / run_folder.SUMMARY).exists():
            _log.info(for_terminal(f"{cell.label}: already finished"))
        else:
            self._play(cell, settings, folder)
        tuned = {key: str(value) for key, value in point.items()}
        at_edge = edges(cell, point)
        return CellResult(
            cell.dataset, cell.algorithm, folder, tuned, trials=trials, sweeps=sweeps, edges=at_edge
        )

    def _play(self, cell: Cell, settings: RunSettings, folder: Path) -> None:
        """Play a cell's reported run, from its checkpoint if it has one."""
        checkpoint = folder / run_folder.CHECKPOINT
        ckpt_path = checkpoint if checkpoint.exists() else None
        settings = settings.model_copy(update={"ckpt_path": ckpt_path})
        data = self._load(settings)
        outcome = run(
            settings, data, folder, final_checkpoint=False, dataset=cell.dataset, parts=cell.parts
        )
        assert outcome is not None
        if outcome.signal:
            raise Stopped(outcome.signal)
        rounds = outcome.summary["rounds"]
        if rounds < data.stream.stop:
            (folder / run_folder.SUMMARY).unlink()
            raise BanditError(f"A callback or a time limit ended it at round {rounds:,}.")
        lines = run_folder.describe(outcome.summary).splitlines()
        _log.info(for_terminal("; ".join(" ".join(line.split()) for line in lines)))

    def _run_trials(self, cell: Cell, changes: Tree, is_forced: bool) -> list[Trial]:
        """Return a trial for each grid point. Each is saved at once, so a restart repeats none."""
        path = self.folder / f"{cell.slug}--tuning.json"
        trials: dict[str, Trial] = json.loads(path.read_bytes()) if path.exists() else {}
        digests = [self._digest(cell.settings(point, changes)) for point in cell.grid_points]
        if is_forced:
            trials = {digest: trial for digest, trial in trials.items() if digest not in digests}
        for digest, point in zip(digests, cell.grid_points, strict=True):
            if digest not in trials:
                settings = cell.settings(point, changes)
                trials[digest] = try_point(settings, self._load, point, cell.parts)
                write_json(path, trials)
        return [trials[digest] for digest in digests]

    def _load(self, settings: RunSettings) -> BanditDataModule:
        key = repr(settings.model_dump(include={"data", "rounds", "delay"}))
        if key not in self._loaded:
            data = load_data(settings, self.data)
            if self._loaded or not self._shows_notes:
                data.has_shown_notes = True
            self._loaded[key] = data
        return self._loaded[key]

    def _digest(self, settings: RunSettings) -> str:
        """Name a run after its settings, data and code, so no result stands in for another."""
        left_out = _SETTINGS_THAT_CHANGE_NO_RESULT | {"data"}
        deciding = settings.model_dump(mode="json", exclude=left_out, exclude_defaults=True)
        data = self._load(settings)
        parts = [deciding, data_identity(data), data.delay, self._code_digests(settings)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]

    def _code_digests(self, settings: RunSettings) -> list[str]:
        paths = [path for path in (*settings.class_paths, settings.data.class_path) if path]
        for path in set(paths) - self._class_digests.keys():
            self._class_digests[path] = class_digest(path)
        return [library_digest(), *(self._class_digests[path] for path in paths)]
