"""The decision log stays true, readable, and out of a request's way."""

import itertools
from pathlib import Path

import pytest

from lightning_bandits import BanditError, PlugTS
from lightning_bandits.logs.open import open_log
from tests.serving.helpers import lines

ITEMS = [{"id": "a"}, {"id": "b"}]


@pytest.mark.parametrize("order", list(itertools.permutations([0, "1", "two"])))
def test_erasing_lines_in_any_order_leaves_plain_json_lines(order, tmp_path):
    path = tmp_path / "log.jsonl"
    agent, left = PlugTS(log=path), [0, "1", "two"]
    for id in left:
        agent.observe(agent.select(ITEMS, id=id, context={"user": f"user-{id}"}).id, 1)
    for id in order:
        agent.retract(id)
        left.remove(id)
        assert [line["id"] for line in lines(path)] == left and f"user-{id}" not in path.read_text()
        assert not left or len(open_log(path)) == len(left)
    agent.observe(agent.select(ITEMS, id=3).id, 1)
    assert [line["id"] for line in lines(path)] == [3]


def test_a_restarted_agent_corrects_the_lines_of_the_one_before(tmp_path):
    path = tmp_path / "log.jsonl"
    agent = PlugTS(log=path, max_pending=1)
    agent.select_batch([ITEMS] * 3, ids=[1, 11, 111])
    agent.sync()
    agent.save(tmp_path / "agent.pt")
    PlugTS.load(tmp_path / "agent.pt", log=path).observe(1, 1 / 3)
    assert [line["reward"] for line in lines(path)] == [1 / 3, 0]


def test_each_worker_corrects_its_own_log(url, tmp_path):
    here, there = (PlugTS(store=url, log=tmp_path / name, max_pending=1) for name in "ab")
    first, _ = here.select_batch([ITEMS] * 2)
    here.sync()
    there.observe(first.id, 1)
    here.sync()
    assert [line["reward"] for line in lines(tmp_path / "a")] == [1] and not lines(tmp_path / "b")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no full device here")
def test_a_full_disk_stops_nothing_and_the_lines_come_later(tmp_path, caplog):
    path = tmp_path / "log.jsonl"
    agent = PlugTS(log=path, max_pending=1)
    path.unlink()
    path.symlink_to("/dev/full")
    made = [agent.select(ITEMS) for _ in range(5)]
    assert agent.observe(made[0].id, 1) and caplog.text.count("No space left") == 1
    path.unlink()
    agent.expire()
    assert [line["reward"] for line in lines(path)] == [1, 0, 0, 0, 0]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no full device here")
def test_no_line_is_dropped_when_memory_is_full_too(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning_bandits.serving.decision_log._MOST_UNWRITTEN_BYTES", 1000)
    path = tmp_path / "log.jsonl"
    agent = PlugTS(log=path)
    path.unlink()
    path.symlink_to("/dev/full")
    with pytest.raises(BanditError, match=r"No space left.* lines already wait"):
        for id in range(100):
            agent.observe(agent.select(ITEMS, id=id).id, 1)
    path.unlink()
    agent.observe(agent.select(ITEMS, id=id).id, 1)
    assert id > 2 and [line["id"] for line in lines(path)] == list(range(id + 1))


def copy_and_truncate(path, rotated):
    rotated.write_bytes(path.read_bytes())
    path.write_bytes(b"")


@pytest.mark.parametrize(
    ("rotate", "name", "restarts"),
    [
        (Path.rename, "monday.jsonl", False),
        (Path.rename, "log.jsonl-20260101", True),
        (copy_and_truncate, "log.jsonl.1", False),
    ],
)
def test_corrections_and_retractions_reach_a_rotated_file(rotate, name, restarts, tmp_path):
    path, rotated, unrelated = tmp_path / "log.jsonl", tmp_path / name, tmp_path / "log-2.jsonl"
    agent = PlugTS(log=path, max_pending=1)
    agent.select_batch([ITEMS] * 4, ids=[1, 2, 3, 4])
    agent.sync()
    unrelated.write_bytes(before := path.read_bytes())
    rotate(path, rotated)
    if restarts:
        agent.save(tmp_path / "agent.pt")
        agent = PlugTS.load(tmp_path / "agent.pt", log=path)
    assert agent.observe(1, 0.5) and agent.retract(2)
    assert [(line["id"], line["reward"]) for line in lines(rotated)] == [(1, 0.5), (3, 0)]
    assert unrelated.read_bytes() == before


def test_a_url_is_no_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BanditError, match="goes to store") as refusal:
        PlugTS(log="postgresql://me:secret@127.0.0.1/db")
    assert "secret" not in str(refusal.value) and not list(tmp_path.iterdir())
