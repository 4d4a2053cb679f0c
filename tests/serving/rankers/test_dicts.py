"""Agents on plain dicts: with no ranker, an outside one's scores, or a trained policy."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from lightning_bandits import BanditError, PlugTS, load_policy
from lightning_bandits.cli import main

TOPICS = ["sport", "news", "food"]


def rates(agent, candidates, **context):
    return agent.posterior(candidates, context=context)[0].sigmoid().tolist()


def serve(agent, candidates, true_rates, requests, seed=0):
    """Return the share that each candidate had of the last batch."""
    random = np.random.default_rng(seed)
    for _ in range(requests // 50):
        made = agent.select_batch([candidates] * 50)
        actions = [one.action for one in made]
        agent.observe_batch(
            [one.id for one in made], random.random(50) < np.take(true_rates, actions)
        )
    return np.bincount(actions, minlength=len(candidates)) / 50


def test_context_by_feature_crosses_carry_over_to_new_items_and_ids_do_no_harm():
    agent, random = PlugTS(), np.random.default_rng(0)
    plans, topics = random.integers(3, size=(2, 2000))
    rows = [
        {"id": at, "topic": TOPICS[topic], "title": f"t{at}"} for at, topic in enumerate(topics)
    ]
    contexts = [{"plan": int(plan), "user": f"u{random.integers(5000)}"} for plan in plans]
    agent.learn(rows, random.random(2000) < np.where(plans == topics, 0.4, 0.1), contexts=contexts)
    new = [{"id": topic, "topic": topic, "title": "unseen"} for topic in TOPICS]
    for plan in range(3):
        expected = [0.4 if topic == plan else 0.1 for topic in range(3)]
        assert rates(agent, new, plan=plan, user="u1") == pytest.approx(expected, abs=0.08)
    assert not any(key == "user" for key, _ in agent._worker.learner.effects.terms.context.places)


def test_numbers_lists_and_nested_dicts_are_features():
    def item(id, price, is_red, width):
        tags = ["sale", "red"] if is_red else ["sale"]
        return {"id": id, "price": price, "tags": tags, "size": {"width": width}, "note": None}

    agent, random = PlugTS(loss="squared"), np.random.default_rng(0)
    price, width = random.lognormal(4, 1, 600), random.normal(size=600)
    is_red = random.random(600) < 0.5
    rewards = -np.log(price) + is_red + 0.5 * width + random.normal(0, 0.1, 600)
    agent.learn(list(map(item, range(600), price, is_red, width)), rewards)
    asked = [
        item("a", 50, 0, 0),
        item("b", 50 * math.e, 0, 0),
        item("c", 50, 1, 0),
        item("d", 50, 0, 1),
    ]
    means = agent.posterior(asked)[0]
    assert (means[1:] - means[0]).tolist() == pytest.approx([-1, 1, 0.5], abs=0.1)


@pytest.mark.parametrize(("returns", "scores"), [("auto", [0.02, 0.5]), ("logit", [-3.892, 0])])
def test_a_score_is_where_an_item_starts(returns, scores):
    candidates = [{"id": at, "score": score} for at, score in enumerate(scores)]
    assert rates(PlugTS(returns=returns), candidates) == pytest.approx([0.02, 0.5], abs=1e-3)


@pytest.mark.parametrize("scores", [(0.1, 0.08, 0), (1, 0.08, 0.08), (1, 0, 0), (0.1, 0.08, None)])
def test_a_score_of_0_or_1_or_none_writes_nothing_off(scores):
    candidates = [{"id": at, "score": score} for at, score in enumerate(scores)]
    agent = PlugTS(seed=0)
    assert agent.select(candidates, explore=False).action == 0
    assert serve(agent, candidates, [0.1, 0.08, 0.3], 3000)[2] > 0.8


@pytest.mark.parametrize("new_score", [0.1, 0.04])
def test_a_retrained_rankers_correction_is_not_counted_twice(any_agent, new_score):
    agent, random = any_agent(), np.random.default_rng(0)
    before = [{"id": "a", "score": 0.04}, {"id": "b", "score": 0.04}]
    agent.learn(before * 1500, random.random(3000) < [0.1, 0.04] * 1500)
    waiting, learned = agent.select(before), rates(agent, before)
    agent.swap(version="v2")
    agent.observe(waiting.id, 0)
    after = [{"id": "a", "score": new_score}, before[1]]
    assert rates(agent, after) == pytest.approx([0.1, 0.04], abs=0.02)
    agent.swap(version="initial")
    assert rates(agent, before) == pytest.approx(learned, abs=0.002)


def test_it_is_saved_and_judged_with_no_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    candidates = [{"id": f"item {topic}", "topic": topic} for topic in TOPICS]
    served, random = PlugTS(log="log.jsonl", holdout=0.9, seed=0), np.random.default_rng(0)
    plans = random.choice(TOPICS, 2000).tolist()
    made = served.select_batch([candidates] * 2000, contexts=[{"plan": plan} for plan in plans])
    truth = [0.5 if plan in one.item else 0.1 for plan, one in zip(plans, made, strict=True)]
    served.observe_batch([one.id for one in made], random.random(2000) < truth)

    taught = PlugTS()
    pairs = [(one, plan) for one in candidates for plan in TOPICS] * 30
    rewards = [one["topic"] == plan for one, plan in pairs]
    taught.learn([one for one, _ in pairs], rewards, contexts=[{"plan": at} for _, at in pairs])
    taught.save("agent.pt")
    assert rates(PlugTS.load("agent.pt"), candidates, plan="food") == rates(
        taught, candidates, plan="food"
    )
    main(["evaluate", "--log", "log.jsonl", "--policy", "agent.pt", "--output_dir", "judged"])
    summary = json.loads((tmp_path / "judged/summary.json").read_text())
    assert summary["verdict"] == "better"
    assert summary["estimates"]["dr"]["value"] == pytest.approx(0.5, abs=0.06)


@pytest.mark.slow
def test_a_tables_policy_starts_as_itself_takes_new_items_and_learns_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ages = np.random.default_rng(0).uniform(18, 80, 400)
    table = pd.DataFrame({"age": ages, "plan": np.where(ages > 50, "gold", "free")})
    table.to_csv("plans.csv", index=False)
    flags = "--data.path plans.csv --data.target plan --wandb.mode disabled --output_dir run"
    main(["train", *flags.split()])
    agent = PlugTS.load("run/policy.pt", seed=0, store="sqlite:///bandit.db")
    plans, user = [{"id": "free"}, {"id": "gold"}], {"age": 70}
    mean, _ = load_policy("run/policy.pt").posterior(plans, user)
    (free, gold), std = agent.posterior(plans, context=user)
    assert [free, gold] == pytest.approx(mean)
    # Gold wins nine draws in ten. Free is still a contender, so 1% and then 10% are at random.
    wins = torch.special.ndtr((gold - free) / std.norm()).item()
    assert wins > 0.9
    drawn = 0.99 * 0.9
    chance = drawn * wins + (1 - drawn) / 2
    assert agent.probabilities(plans, context=user)[1].item() == pytest.approx(chance, abs=1e-4)

    plans.append({"id": "platinum"})
    for _ in range(30):
        made = agent.select_batch([plans] * 20, contexts=[user] * 20)
        agent.observe_batch([one.id for one in made], [one.item == "platinum" for one in made])
    agent.save("agent.pt")
    for again in (
        PlugTS.load("agent.pt"),
        PlugTS.load("run/policy.pt", store="sqlite:///bandit.db"),
    ):
        assert again.probabilities(plans, context=user)[2] > 0.9


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda agent: agent.select([]), "a list of dicts"),
        (lambda agent: agent.select(torch.eye(2)), "a list of dicts"),
        (lambda agent: agent.select({"id": "a"}), "a list of dicts"),
        (lambda agent: agent.select([{"name": "a"}]), "needs an id"),
        (lambda agent: agent.select([{"id": 1.5}]), "needs an id"),
        (lambda agent: agent.select([{"id": 1}, {"id": "1"}]), "a different name"),
        (lambda agent: agent.select([{"id": 1, "score": 3.5}]), "returns='logit'"),
        (lambda agent: agent.select([{"id": 1, "score": "high"}]), "must be a number"),
        (lambda agent: agent.select([{"id": 1, "score": math.nan}]), "must be a number"),
        (lambda agent: agent.select([{"id": 1, "price": math.inf}]), "finite numbers"),
        (lambda agent: agent.select([{"id": 1}], items=["a"]), "take no items"),
        (lambda agent: agent.learn([{"id": 1}] * 3, [0] * 3, contexts=[{}] * 2), "2 contexts"),
        (lambda agent: agent.swap(), "needs the new ranker's name"),
        (lambda agent: agent.swap(nn.Linear(1, 1)), "only a version"),
        (lambda agent: agent.export("agent.pt2"), "torch model"),
        (lambda agent: PlugTS(learn_head=True), "goes with a torch model"),
        (lambda agent: PlugTS(nn.Linear(1, 1), segments=["plan"]), "go with item_key"),
        (lambda agent: PlugTS(segments=["pln"]).select([{"id": 1}], context={"plan": 1}), "'plan'"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(attempt, message, saved):
    agent = PlugTS()
    before = saved(agent)
    with pytest.raises(BanditError, match=message):
        attempt(agent)
    assert saved(agent) == before
