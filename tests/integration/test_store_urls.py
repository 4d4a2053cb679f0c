import gc
import platform
from pathlib import Path

import pytest
import torch

from lightning_bandits import PlugTS
from lightning_bandits.experiments.settings import RunSettings
from lightning_bandits.io.files import cache_folder

# Nothing connects: each of these is refused as no file.
URL = "postgresql://ann:hunter2@127.0.0.1/shop?sslpassword=hunter2"


@pytest.mark.parametrize(
    "line",
    [
        "train --data.target y --data.path",
        "train --config",
        "train --output_dir",
        "train --data.dir",
        "train",
        "evaluate --log log.csv --policy",
        "evaluate --log log.csv --data.item_table",
        "export --output x.pt2 --policy",
        "synth-log --output",
    ],
)
def test_a_url_in_place_of_a_file_is_refused_without_its_password(cli, line):
    cli.refusal(cli, line, URL)
    assert "hunter2" not in cli.out + cli.err
    assert not list(Path().iterdir())


def test_saved_settings_have_no_password():
    settings = RunSettings.read({"data": {"kind": "log", "path": URL}})
    assert settings.data.path == URL
    assert settings.model_dump(mode="json")["data"]["path"] == "postgresql://ann@127.0.0.1/shop"


def test_replay_reads_a_store(cli):
    agent = PlugTS(torch.nn.Linear(1, 1), store="sqlite:///bandit.db", refit=False)
    for turn in range(20):
        decision = agent.select(torch.ones(1, 1), items=["hat"])
        agent.observe(decision.id, turn % 2)
    cli.replay("--data.path sqlite:///bandit.db --data.partition 10")
    assert "Read 20 rewarded decisions" in cli.err


def test_no_copy_of_a_store_outlives_the_command(cli):
    agent = PlugTS(torch.nn.Linear(1, 1), store="sqlite:///bandit.db", refit=False)
    agent.observe(agent.select(torch.ones(1, 1), items=["hat"]).id, 1)
    # A killed process, and an earlier release, have each left one.
    for left in (f"logs/store-{platform.node()}-{2**30}-x", "stores"):
        (cache_folder() / left).mkdir(parents=True)
        (cache_folder() / left / "decisions.jsonl").touch()
    cli("evaluate --log sqlite:///bandit.db")
    gc.collect()
    assert [path.name for path in cache_folder().rglob("*")] == ["logs"]
