"""Draws, slates and their propensities."""

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn

from lightning_bandits import PlugTS
from lightning_bandits.serving.gaussians import Gaussians
from tests.serving.helpers import ladder, lines


def test_exploring_can_be_switched_off_for_a_request_or_for_good():
    model, rows = ladder(0.0, 0.1, 0.0)
    agent = PlugTS(model, nu=100.0)
    plain = [agent.select(rows, explore=False), *agent.select_batch([rows] * 20, explore=False)]
    assert {one.action for one in agent.select_batch([rows] * 50)} == {0, 1, 2}
    agent.nu = 0
    assert {
        (one.action, one.propensity, one.std) for one in plain + agent.select_batch([rows] * 20)
    } == {(1, 1, 0)}
    assert [one.propensity for one in agent.select_slate(rows, 5)] == [1, 0.5, 0.5]


def test_a_cap_keeps_far_candidates_out_and_the_propensities_exact():
    model, rows = ladder(9.0, 1.0, 0.5, 0.0, -1.0)
    agent, mask = PlugTS(model, nu=2.0, max_gap=0.6), [False] + [True] * 4
    best = special.ndtr(0.5 / 2)
    assert agent.probabilities(rows, mask=mask).tolist() == pytest.approx(
        [0, best, 1 - best, 0, 0], abs=1e-3
    )
    slates = [agent.select_slate(rows, 9, mask=mask) for _ in range(40)]
    assert {tuple(one.action for one in slate) for slate in slates} == {(1, 2, 3, 4), (2, 1, 3, 4)}
    chances = agent.slate_probabilities(rows, 9, mask=mask)
    for slate in slates:
        expected = [best if slate[0].action == 1 else 1 - best] * 2 + [1, 1]
        assert [one.propensity for one in slate] == pytest.approx(expected, abs=0.03)
        assert [chances[place, one.action] for place, one in enumerate(slate)] == pytest.approx(
            expected, abs=0.03
        )


@pytest.mark.parametrize("certain", [0, 2])
def test_a_long_slates_propensities_are_the_frequencies_of_many_draws(certain):
    random = np.random.default_rng(0)
    scores = Gaussians(random.normal(size=(1, 60)), 10 ** random.uniform(-2, 0, (1, 60)))
    scores.std[0, np.argsort(-scores.mean[0])[:certain]] = 0
    ranks = random.normal(scores.mean, scores.std, (40_000, 60)).argsort(1)[:, :-11:-1]
    for slate in ranks[:5]:
        chances, errors = scores.lower_propensities(slate.tolist())
        assert (abs(chances - (ranks == slate).mean(0)[1:]) < 4 * errors + 0.006).all()
        assert errors.max() < 0.008


def test_propensities_are_the_frequencies_of_100_000_draws(model, offer):
    agent, rows, mask = (
        PlugTS(model, nu=0.5, seed=0),
        offer(0),
        np.array([True, True, False, True, True, True]),
    )
    agent.warm_start(offer(1, 20))
    chances, (mean, std) = agent.probabilities(rows, mask=mask).numpy(), agent.posterior(rows)
    draws = np.random.default_rng(0).normal(np.where(mask, mean, -np.inf), std, (100_000, 6))
    decisions = [agent.select(rows, mask=mask) for _ in range(400)]
    assert chances.sum() == pytest.approx(1) and chances[2] == 0
    for actions in (draws.argmax(1), [decision.action for decision in decisions]):
        error = np.sqrt(chances * (1 - chances) / len(actions))
        assert (abs(np.bincount(actions, minlength=6) / len(actions) - chances) <= 4 * error).all()
    for decision in decisions:
        k = decision.action
        assert (decision.propensity, decision.mean, decision.std) == (chances[k], mean[k], std[k])


@pytest.mark.parametrize("nu", [0, 1e-30])
def test_ties_are_broken_evenly(nu):
    agent = PlugTS(nn.Linear(2, 1), nu=nu, seed=0)
    decisions = [agent.select(torch.ones(2, 2)) for _ in range(100)]
    assert 30 < sum(decision.action for decision in decisions) < 70
    assert {round(decision.propensity, 6) for decision in decisions} == {0.5}
    assert agent.select(torch.ones(1, 2)).propensity == 1


@pytest.mark.parametrize("options", [{"nu": 1.0}, {"item_key": "item", "holdout": 0.3}])
def test_a_batch_is_its_requests_in_turn_with_or_without_propensities(model, offer, options):
    options = options | {"seed": 0}
    requests, single = [offer(seed, 1 + seed // 3) for seed in range(20)], PlugTS(model, **options)
    batch = PlugTS(model, propensities=False, **options).select_batch(requests)
    assert [one.action for one in map(single.select, requests)] == [one.action for one in batch]
    assert {decision.propensity for decision in batch} == {None}


def test_a_slate_has_a_probability_for_each_place(model, offer, tmp_path):
    agent, rows = PlugTS(model, nu=0.2, seed=0, log=tmp_path / "log"), offer(0)
    ranks = (
        np.random.default_rng(1).normal(*agent.posterior(rows), (100_000, 6)).argsort(1)[:, ::-1]
    )
    slate = agent.select_slate(rows, 4)
    assert len({decision.action for decision in slate}) == 4
    assert slate[0].propensity == agent.probabilities(rows)[slate[0].action]
    for place, decision in enumerate(slate):
        frequency = (ranks[:, place] == decision.action).mean()
        assert abs(decision.propensity - frequency) < 4 * decision.propensity_error + 0.004
        assert (0 < decision.propensity_error < 0.008) == (place > 0)
    agent.observe(slate[2].id, 1)
    agent.expire()
    assert [(line["position"], line["reward"]) for line in lines(tmp_path / "log")] == [
        (1, 0),
        (2, 0),
        (3, 1),
        (4, 0),
    ]


@pytest.mark.parametrize("loss", ["logistic", "squared"])
@pytest.mark.parametrize("count", [5, 20])
def test_a_runner_up_stays_in_the_log_however_sure_the_agent_is(loss, count):
    rates = [0.1, 0.08] + [0.01] * (count - 2)
    items = [{"id": at, "score": rate} for at, rate in enumerate(rates)]
    agent = PlugTS(loss=loss)
    for item, rate in zip(items[:3], rates, strict=False):
        agent.learn([item] * 5000, np.arange(5000) * 37 % 100 < round(100 * rate))
    mean, std = agent.posterior(items)
    assert mean[0] - mean[1] > 4 * std[:2].norm()  # A draw would all but never pick it.

    chances = agent.probabilities(items)
    assert chances[1] == pytest.approx(0.11 * 5 / count**2, rel=0.02)
    assert chances[2] == pytest.approx(0.01 * 5 / count**2, rel=0.15)


@pytest.mark.parametrize("max_gap", [None, 0.5])
def test_propensities_allow_for_the_holdout_and_the_uniform_share(max_gap):
    items = [{"id": at, "score": score} for at, score in enumerate([0.1, 0.09, 0.08, 0.001, 0.2])]
    mask = [True] * 4 + [False]
    agent = PlugTS(holdout=0.3, max_gap=max_gap, seed=0)
    expected = agent.slate_probabilities(items, 3, mask=mask).numpy()
    uniform = 0.01 * (1 - 0.1 * 3 / 4)  # Three of the four are contenders.
    assert expected[0, 3] == pytest.approx(0.0 if max_gap else 0.7 * uniform / 4, abs=1e-6)

    singles = agent.select_batch([items] * 20_000, masks=[mask] * 20_000)
    shares = np.bincount([one.action for one in singles], minlength=5) / 20_000
    assert (abs(shares - expected[0]) <= 4 * np.sqrt(expected[0] / 20_000)).all()
    assert all(one.propensity == pytest.approx(expected[0, one.action]) for one in singles[:99])
    assert np.mean([one.holdout for one in singles]) == pytest.approx(0.3, abs=0.015)
    assert {one.action for one in singles if one.holdout} == {0}

    slates = [agent.select_slate(items, 3, mask=mask) for _ in range(400)]
    for place in (1, 2):
        shares = np.bincount([slate[place].action for slate in slates], minlength=5) / 400
        assert shares == pytest.approx(expected[place], abs=0.08)
        for slate in slates:
            assert slate[place].propensity == pytest.approx(
                expected[place, slate[place].action], abs=0.04
            )
