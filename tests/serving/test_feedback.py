"""Rewards as sites send them, with and without a store."""

import time

import numpy as np
import pytest
import torch
from torch import nn

from lightning_bandits import BanditError, PlugTS
from tests.serving.helpers import Scorer, catalogue, ladder, lines, log

ITEMS = [{"id": "a"}, {"id": "b"}]


def counts(agent, *keys):
    stats = agent.stats()
    return tuple(stats[key] for key in keys)


def test_a_site_that_reports_only_clicks_teaches_the_true_rates(any_agent):
    agent, random = any_agent(nu=4.0), np.random.default_rng(0)
    for _ in range(30):
        made = agent.select_batch([ITEMS] * 40)
        clicked = [one.id for one in made if random.random() < (0.3 if one.item == "a" else 0.1)]
        agent.observe_batch(clicked, [1] * len(clicked))
    assert agent.posterior(ITEMS)[0].sigmoid().tolist() == pytest.approx([0.3, 0.1], abs=0.12)
    assert 0.2 < agent.stats()["mean_reward"] < 0.35 and agent.stats()["expired"] == 0


def test_a_decision_waits_ten_minutes_and_silence_then_earns_0(any_agent, wait):
    agent = any_agent()
    first, second, third = agent.select_batch([ITEMS] * 3)
    wait(599)
    assert agent.observe(first.id, 1) and not agent.observe(first.id, 1)
    assert agent.pending == 2
    wait(2)
    assert not agent.observe(second.id, 1) and not agent.observe(first.id, 0, "like")
    assert counts(agent, "pending", "observed", "expired", "repeated", "late") == (0, 1, 2, 1, 2)
    assert agent.stats()["mean_reward"] == 1 / 3 and not agent.observe(third.id, 1)


def test_no_click_counts_before_its_silent_peers_nor_waits_for_the_window(
    any_agent, wait, tmp_path
):
    agent = any_agent(log=tmp_path / "log")
    made = agent.select_batch([ITEMS] * 10)
    wait(30)
    agent.observe(made[9].id, 1)
    assert agent.stats()["mean_reward"] is None and agent.items == lines(tmp_path / "log") == []
    wait(15)
    assert agent.stats()["mean_reward"] == 0.1 and agent.pending == 9
    assert sum(one["showings"] for one in agent.item_stats().values()) == 10

    before = agent.posterior(ITEMS)[0][made[2].action]
    wait(500)
    assert agent.observe(made[2].id, 1) and agent.stats()["mean_reward"] == 0.2
    assert agent.posterior(ITEMS)[0][made[2].action] > before
    logged = [(line["id"], line["reward"]) for line in lines(tmp_path / "log")]
    assert logged == [(one.id, at in (2, 9)) for at, one in enumerate(made)]


def test_a_busy_site_loses_no_click_within_its_window(any_agent, wait):
    agent = any_agent(max_pending=5, propensities=False)
    made = agent.select_batch([ITEMS] * 1200)
    agent.sync()
    assert agent.stats()["recent"]["count"] > 900
    wait(300)
    assert all(agent.observe_batch([one.id for one in made], [1] * 1200))
    assert counts(agent, "mean_reward", "expired", "late") == (1.0, 0, 0)
    assert {one["reward"] for one in agent.item_stats().values()} == {1.0}


def test_past_the_limit_a_decision_is_refused_and_nothing_is_lost(monkeypatch, wait):
    monkeypatch.setattr("lightning_bandits.serving.stores.base.MOST_OPEN", 3)
    agent = PlugTS()
    made = agent.select_batch([ITEMS] * 3)
    with pytest.raises(BanditError, match="already holds 3 decisions"):
        agent.select(ITEMS)
    assert all(agent.observe_batch([one.id for one in made], [1] * 3))
    wait(601)
    assert agent.select(ITEMS).item in "ab"


def test_named_events_add_up_and_each_counts_once(any_agent, tmp_path):
    agent, oracle = any_agent(loss="squared", log=tmp_path / "log"), PlugTS(loss="squared")
    for each in (agent, oracle):
        each.learn(ITEMS * 3, [5, 9, 7, 3, 6, 8])
    decision = agent.select(ITEMS[:1])
    assert agent.observe(decision.id, 1.0) and agent.observe(decision.id, 20.0, event="purchase")
    assert agent.observe_batch([decision.id] * 3, [9, 9, 9], "purchase") == [False] * 3
    assert counts(agent, "mean_reward", "observed", "repeated") == (21, 1, 3)
    assert [line["reward"] for line in lines(tmp_path / "log")] == [21]
    oracle.learn(ITEMS[:1], [21])
    assert agent.item_stats()["a"]["reward"] == oracle.item_stats()["a"]["reward"]
    for each in (agent, oracle):
        each.learn(ITEMS[1:], [4])
    assert agent.posterior(ITEMS)[0].tolist() == pytest.approx(oracle.posterior(ITEMS)[0], rel=0.1)


def test_among_negative_rewards_silence_is_dropped_and_counted(any_agent, wait, tmp_path):
    agent = any_agent(loss="squared", log=tmp_path / "log")
    made = agent.select_batch([ITEMS] * 5)
    agent.observe(made[3].id, -2.0)
    wait(100)
    agent.sync()
    agent.observe(made[1].id, -4.0)
    wait(600)
    assert counts(agent, "mean_reward", "expired") == (-3.0, 3)
    assert [line["reward"] for line in lines(tmp_path / "log")] == [-2, -4]
    assert sum(one["showings"] for one in agent.item_stats().values()) == 2


def test_where_every_decision_gets_an_amount_a_slow_one_is_not_learned_as_0(any_agent, wait):
    agent = any_agent(loss="squared")
    slow, lost, *prompt = agent.select_batch([ITEMS[:1]] * 20)
    agent.observe_batch([one.id for one in prompt], [100] * 18)
    wait(60)
    assert agent.item_stats()["a"]["reward"] == 100
    agent.observe(slow.id, 100)
    assert agent.item_stats()["a"]["showings"] == 19
    wait(600)
    assert agent.item_stats()["a"]["reward"] == 95 and not agent.observe(lost.id, 100)


@pytest.mark.parametrize("options", [{"item_key": "item"}, {"refit_every": 4, "refit_rate": 0.01}])
@pytest.mark.parametrize("closed", [False, True])
def test_a_retracted_decision_is_as_if_it_had_never_been(any_agent, options, closed, tmp_path):
    options = options | {"loss": "squared", "nu": 1.0}
    agent, oracle = (
        any_agent(Scorer(), log=tmp_path / "log", **options),
        PlugTS(Scorer(), **options),
    )
    rows = log(30)
    for at in range(30):
        row = {name: values[[at]] for name, values in rows.items()}
        for each in (agent,) if at == 29 else (agent, oracle):
            each.observe(each.select(row, id=at).id, 1e6 if at == 29 else at % 5)
    if closed:
        agent.expire()
    assert agent.retract(29) and not agent.retract(29) and not agent.observe(29, 1, "more")
    torch.testing.assert_close(agent.posterior(catalogue(12)), oracle.posterior(catalogue(12)))
    assert counts(agent, "mean_reward", "retracted") == (pytest.approx(56 / 29), 1)
    assert [line["id"] for line in lines(tmp_path / "log")] == list(range(29))


@pytest.mark.parametrize("later", [0, 150])
def test_a_retraction_from_a_long_history_is_subtracted(monkeypatch, later):
    monkeypatch.setattr("lightning_bandits.serving.learners.base._SHORT_HISTORY", 0)
    agent, oracle = PlugTS(loss="squared"), PlugTS(loss="squared")
    rewards = np.random.default_rng(0).normal([1, 2] * (100 + later))
    for each in (agent, oracle):
        each.learn(ITEMS * 100, rewards[:200])
        if each is agent:
            each.observe(each.select(ITEMS[:1], id="bad").id, 40)
        if later:
            each.learn(ITEMS * later, rewards[200:])
    expected = oracle.posterior(ITEMS)[0]
    assert agent.posterior(ITEMS)[0][0] > expected[0] + 0.1
    agent.retract("bad")
    assert agent.posterior(ITEMS)[0].tolist() == pytest.approx(expected.tolist(), abs=0.01)


@pytest.mark.parametrize("is_rebuilt", [False, True])
def test_a_reward_that_has_left_the_history_is_unlearned_too(any_agent, is_rebuilt):
    agent, oracle = (make(loss="squared", max_history=50) for make in (any_agent, PlugTS))
    rewards = np.random.default_rng(0).normal([1, 2] * 100)
    for each in (agent, oracle):
        each.learn(ITEMS * 50, rewards[:100])
        if each is agent:
            each.observe(each.select(ITEMS[:1], id="bad").id, 30)
        each.learn(ITEMS * 50, rewards[100:])
        if is_rebuilt:
            each.rebuild()
    expected = oracle.posterior(ITEMS)[0]
    harm = agent.posterior(ITEMS)[0] - expected
    assert harm[0] > 0.1 and agent.retract("bad")
    # Its exact time is not known, so its share in the trend with the items' age stays.
    left = agent.posterior(ITEMS)[0] - expected
    assert abs(left).max() < harm[0] / 3 and abs(left[0] - left[1]) < 0.05
    assert agent.item_stats()["a"]["reward"] == pytest.approx(rewards[::2].mean())


def test_a_waiting_decision_can_be_retracted(any_agent):
    agent = any_agent()
    first, second = agent.select_batch([ITEMS] * 2)
    assert agent.retract(first.id) and agent.observe(second.id, 1)
    assert counts(agent, "pending", "mean_reward") == (0, 1.0) and agent.expire() == 0


def test_a_start_up_scripts_log_counts_once_however_often_it_restarts(any_agent, tmp_path):
    def start(agent):
        agent.learn(ITEMS * 20, [0, 1] * 20)
        agent.learn(ITEMS, [1, 1])
        agent.learn(ITEMS, [1, 1])
        return agent

    agent = start(any_agent())
    agent.save(tmp_path / "agent.pt")
    has_store = agent._worker.tracker.store.is_shared
    restarted = start(any_agent() if has_store else PlugTS.load(tmp_path / "agent.pt"))
    assert restarted.item_stats()["a"]["showings"] == 22
    restarted.select(ITEMS)
    restarted.learn(ITEMS, [1, 1])
    assert restarted.item_stats()["a"]["showings"] == 23


def test_a_saved_agents_windows_go_on_where_they_were(wait, tmp_path):
    agent = PlugTS()
    old = agent.select(ITEMS)
    wait(500)
    new, answered = agent.select_batch([ITEMS] * 2)
    agent.observe(answered.id, 0.5)
    agent.save(tmp_path / "agent.pt")
    wait(86_400)
    agent = PlugTS.load(tmp_path / "agent.pt")
    wait(200)
    assert agent.observe_batch([old.id, new.id, answered.id], [1] * 3) == [False, True, False]
    assert counts(agent, "late", "repeated") == (1, 1)


def test_rewards_join_by_id_in_any_order(model, offer, tmp_path):
    agent, oracle = PlugTS(model, refit=False, log=tmp_path / "log"), PlugTS(model)
    buffer, decisions = offer(0), []
    for step in range(5):
        buffer["user"].copy_(offer(step)["user"])  # the caller reuses its tensors
        context = {"hour": np.int64(step), "page": "=home"}
        mask = [False] + [True] * 5
        decisions.append(agent.select(buffer, items="abcdef", mask=mask, context=context))
        oracle.warm_start({name: values[[decisions[-1].action]] for name, values in buffer.items()})
    for step in (3, 0, 4, 2, 1):
        agent.observe(decisions[step].id, step % 2)
    torch.testing.assert_close(agent.posterior(offer(9)), oracle.posterior(offer(9)))
    assert [line["reward"] for line in lines(tmp_path / "log")] == [0, 1, 0, 1, 0]
    assert lines(tmp_path / "log")[3] == {
        "format": 1,
        "id": decisions[3].id,
        "time": pytest.approx(time.time(), abs=600),
        "candidates": list("bcdef"),
        "item": "abcdef"[decisions[3].action],
        "propensity": decisions[3].propensity,
        "reward": 1.0,
        "context": {"hour": 3, "page": "=home"},
    }


def test_a_refit_sees_a_click_that_came_after_its_zero(wait):
    agent, rows = PlugTS(nn.Linear(1, 1), refit_every=1, max_pending=1), torch.ones(1, 1)
    oracle = PlugTS(agent.model, refit_every=1, max_pending=1)
    for each in (agent, oracle):
        each.select_batch([rows] * 50, ids=range(50))
        each.sync()
    agent.observe_batch(range(40), [1] * 40)
    for each in (agent, oracle):
        each.observe(49, 0)
    assert agent.posterior(rows)[0] > oracle.posterior(rows)[0]


def test_the_default_reward_is_what_silence_earns():
    agent = PlugTS(ladder(0.0)[0], loss="squared", default_reward=-1)
    agent.select(torch.ones(1, 1))
    assert agent.expire(older_than=3600) == 0 and agent.expire() == 1
    assert agent.stats()["mean_reward"] == -1


def test_what_has_only_just_begun_to_count_is_saved_too(wait, tmp_path):
    agent = PlugTS()
    agent.select(ITEMS[:1])
    wait(601)
    assert agent.stats()["expired"] == 1
    agent.save(tmp_path / "agent.pt")
    assert PlugTS.load(tmp_path / "agent.pt").items == ["a"]
