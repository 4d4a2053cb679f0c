"""Where items' ids come from, and their effects in a new model or an export."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from lightning_bandits import BanditError, PlugTS
from tests.serving.helpers import Scorer, catalogue, log, outputs


@pytest.mark.parametrize("ids", [[0, 5, 40], [-1, 5, 40], [2**60, 5, 40]])
def test_any_whole_number_is_an_id(ids):
    class Flat(nn.Linear):
        def forward(self, item):
            return super().forward(torch.zeros(len(item), 1))

    agent = PlugTS(Flat(1, 1), item_key="item", nu=1.0)
    for item in reversed(ids):
        agent.learn({"item": [item] * 9}, [0] * 9)
    std = agent.posterior({"item": [*ids, -2, 1, 41, 2**62]})[1]
    assert (std < 0.99 * std[-1]).tolist() == [True] * 3 + [False] * 4


def test_ids_may_be_an_input_a_column_or_names():
    class Columns(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Scorer()

        def forward(self, rows):
            return self.inner(rows[:, :3], rows[:, 3].long())

    def joined(rows):
        return torch.cat([rows["user"], rows["item"][:, None]], 1)

    rows, asked, clicks = log(60), catalogue(14), np.arange(60) % 2
    key, column, names = (
        PlugTS(Scorer(), item_key="item"),
        PlugTS(Columns(), item_key=3),
        PlugTS(Scorer(), item_effects=True),
    )
    key.learn(rows, clicks)
    column.learn(joined(rows), clicks)
    names.learn(rows, clicks, items=[f"n{item}" for item in rows["item"]])
    assert column.items == key.items
    # As a column, the id is one more shared feature.
    assert column.posterior(joined(asked))[0].allclose(key.posterior(asked)[0], atol=0.2)
    torch.testing.assert_close(
        names.posterior(asked, items=[f"n{n}" for n in range(14)]), key.posterior(asked)
    )
    decision = key.select({"user": asked["user"], "item": asked["item"] + 5})
    assert decision.item == str(decision.action + 5)
    with pytest.raises(BanditError, match="Did you mean 'item'"):
        PlugTS(Scorer(), item_key="items").select(asked)


@pytest.mark.parametrize("how", ["assign", "load", "in place"])
def test_a_retrained_model_takes_over_what_it_has_learned(tmp_path, how):
    old, rows, random = Scorer(12), log(3000), np.random.default_rng(1)
    truth = Scorer(12 if how == "in place" else 20)
    truth.bias.weight[:12, 0] = torch.tensor(random.normal(size=12))
    agent = PlugTS(old, item_key="item", loss="squared", nu=1.0, max_history=2000)
    agent.learn(rows, outputs(truth, rows) + random.normal(0, 0.3, 3000))
    waiting, (_, before) = agent.select(catalogue(12)), agent.posterior(catalogue(12))
    weights = copy.deepcopy(truth.state_dict())
    if how == "assign":
        agent.model = truth
    elif how == "load":
        agent.save(tmp_path / "agent.pt")
        agent = PlugTS.load(tmp_path / "agent.pt", truth, weights=False)
    else:
        old.load_state_dict(weights)
        agent.rebuild()
    asked = catalogue(len(truth.bias.weight))
    mean, std = agent.posterior(asked)
    assert mean.numpy() == pytest.approx(outputs(truth, asked), abs=0.06)  # not counted twice
    assert (std[:12] < 1.3 * before).all() and (std[12:] > 2 * before.max()).all()
    assert agent.observe(waiting.id, 1)
    torch.testing.assert_close(agent.model.state_dict(), weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "suffix"),
    [({"item_key": "item", "learn_head": True}, ".onnx"), ({"item_effects": True}, ".pt2")],
)
def test_an_export_has_the_effects(model, offer, exported, tmp_path, options, suffix):
    agent, path, rows = PlugTS(model, **options), tmp_path / f"agent{suffix}", offer(1, 20)
    names = [f"n{item}" for item in rows["item"]]
    agent.learn(
        {name: values[:11] for name, values in rows.items()}, [0, 1] * 5 + [1], items=names[:11]
    )
    agent.export(path)
    numbers = torch.tensor(
        [agent.items.index(name) if name in agent.items else -1 for name in names]
    )
    more = {} if "item_key" in options else {"item_number": numbers}
    torch.testing.assert_close(exported(path)(rows | more), agent.posterior(rows, items=names))


def test_item_stats_count_offers_showings_and_rewards(any_agent):
    agent, items = any_agent(), [{"id": name} for name in "abc"]
    made = agent.select_batch([items] * 30, masks=[[True, True, False]] * 10 + [None] * 20)
    made += agent.select_slate(items, 2)
    agent.observe_batch([one.id for one in made], [one.item == "a" for one in made])
    stats = agent.item_stats()
    assert {name: one["offers"] for name, one in stats.items()} == {"a": 31, "b": 31, "c": 21}
    for name, one in stats.items():
        assert one["showings"] == sum(decision.item == name for decision in made)
        assert one["reward"] in (name == "a", None) and one["deviation"] > 0
    assert stats["a"]["effect"] > stats["b"]["effect"]


def test_an_item_is_explored_more_the_more_it_has_been_on_offer():
    agent = PlugTS()
    always, seldom, incumbent = ({"id": name} for name in ("always", "seldom", "incumbent"))
    requests = [[incumbent | {"score": 0.5}, always | {"score": 0.1}]] * 2000
    requests.append([incumbent | {"score": 0.5}, seldom | {"score": 0.1}])
    made = agent.select_batch(requests, explore=False)
    agent.observe_batch([one.id for one in made], np.arange(2001) % 2)
    std = agent.posterior([always, seldom])[1]
    assert std[0] > 1.3 * std[1]
    agent.nu = 0.5
    deviation = agent.item_stats()["always"]["deviation"]
    assert agent.posterior([always, seldom])[1].tolist() == pytest.approx(
        [deviation * 0.5**0.5] * 2
    )


def test_items_long_out_of_use_leave_memory():
    agent = PlugTS(max_history=80)
    for step in range(400):
        agent.observe(agent.select([{"id": "evergreen"}, {"id": step}]).id, step % 2)
    kept = agent.item_stats()
    assert kept["evergreen"]["offers"] == 400 and 80 <= len(kept) <= 92
    assert set(agent.items) <= set(kept) and "399" in kept


def test_a_model_with_a_new_input_starts_from_the_items_plain_rates(any_agent):
    class WithPrice(Scorer):
        def forward(self, user, item, price):
            return super().forward(user, item) - price[:, None]

    agent, rows = any_agent(Scorer(), item_key="item"), log(600)
    agent.learn(rows, rows["item"] == 3)
    waiting = agent.select(catalogue(12))
    agent.swap(WithPrice())
    priced = catalogue(12) | {"price": torch.zeros(12).double()}
    assert agent.observe(waiting.id, 0) and agent.select(priced, explore=False).item == "3"


@pytest.mark.parametrize("seed", range(8))
def test_rewards_without_noise_are_learned_and_a_later_item_is_still_tried(seed):
    agent = PlugTS(loss="squared", seed=seed)
    worth = {"a": 0.0, "b": 1.0, "c": 0.0, "late": 2.0}

    def serve(names, batches):
        offer = [{"id": name} for name in names]
        for _ in range(batches):
            made = agent.select_batch([offer] * 20, contexts=[{"age": 70}] * 20)
            agent.observe_batch([one.id for one in made], [worth[one.item] for one in made])
        return [one.item for one in made]

    assert serve("abc", 60).count("b") >= 18
    assert serve(worth, 3).count("late") >= 18
    assert all(1e-5 < item["deviation"] < 0.1 for item in agent.item_stats().values())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("key", ["score", "price"])
def test_a_slope_that_was_learned_from_nearly_equal_values_does_no_harm(key, seed):
    rates = {"a": 0.3, "b": 0.3, "c": 0.01, "d": 0.01}
    values = {"a": 0.3, "b": 0.30001, "c": 0.01, "d": 0.6}
    agent = PlugTS(seed=seed)
    random = np.random.default_rng(seed)

    def serve(names, batches):
        offer = [{"id": name, key: values[name]} for name in names]
        for _ in range(batches):
            made = agent.select_batch([offer] * 50)
            shown = np.array([rates[one.item] for one in made])
            agent.observe_batch([one.id for one in made], random.random(50) < shown)
        return shown.mean()

    def assert_no_runaway():
        mean, std = agent.posterior([{"id": name, key: value} for name, value in values.items()])
        assert mean.max() - mean.min() < 6
        assert std.max() < 3

    serve("ab", 2)
    assert_no_runaway()
    agent.learn([{"id": "d", key: values["d"]}], [0])  # The slope lags behind this wider range.
    assert_no_runaway()
    assert serve("abcd", 20) > 0.27
    mean, _ = agent.posterior([{"id": name, key: values[name]} for name in "ab"])
    assert mean.max().sigmoid().item() == pytest.approx(0.3, abs=0.07)
