"""The import paths, names, snippets and example of the first release. They are frozen: mend the code, never them."""

import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

FILES = Path(__file__).parent / "fixtures/format-1"
LINES = (FILES / "imports.txt").read_text().splitlines()


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_released_path_still_has_its_names(line):
    path, *names = line.split()
    module = import_module(path)
    assert [name for name in names if not hasattr(module, name)] == []


def test_an_old_path_is_the_same_module_and_not_a_copy():
    assert import_module("lightning_bandits.networks.mlp") is import_module("lightning_bandits.core.networks.mlp")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", sorted(FILES.glob("programs/*.txt")), ids=lambda path: path.stem)
def test_a_released_program_runs_unchanged(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    scope = {"model": torch.nn.Linear(3, 1), "candidates": torch.eye(3), "__name__": "released"}
    exec(compile(path.read_text(encoding="utf-8"), path.name, "exec"), scope)
    if path.stem == "click_model":
        clicks = scope["main"](tmp_path, seeds=2)
        assert sum(clicks["PlugTS"]) > sum(clicks["Greedy"]) and (tmp_path / "agent.pt2").exists()
