"""Every import path and public name of the first release. The list is frozen: mend the code, never the list."""

from importlib import import_module
from pathlib import Path

import pytest

LINES = (Path(__file__).parent / "fixtures/format-1/imports.txt").read_text().splitlines()


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.split()[0])
def test_a_released_path_still_has_its_names(line):
    path, *names = line.split()
    module = import_module(path)
    assert [name for name in names if not hasattr(module, name)] == []


def test_an_old_path_is_the_same_module_and_not_a_copy():
    assert import_module("lightning_bandits.networks.mlp") is import_module("lightning_bandits.core.networks.mlp")
