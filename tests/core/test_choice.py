import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special

from lightning_bandits.core.choice import win_probabilities


def wins(mean, std, mask=None):
    mask = None if mask is None else torch.tensor(mask)
    return win_probabilities(
        torch.tensor(np.array(mean, float)), torch.tensor(np.array(std, float)), mask
    ).numpy()


def by_quadrature(mean, std, k):
    """Integrate in the candidate's own deviations, with breaks where other scores change fast."""
    others = np.arange(len(mean)) != k
    gap, spread = mean[k] - mean[others], std[others]
    breaks = ((np.outer(spread, [-6, 0, 6]) - gap[:, None]) / std[k]).ravel()[:60]

    def density(z):
        return (
            np.exp(-z * z / 2)
            / np.sqrt(2 * np.pi)
            * special.ndtr((gap + std[k] * z) / spread).prod()
        )

    return integrate.quad(density, -8, 8, points=breaks[abs(breaks) < 8], limit=200, epsabs=1e-6)[0]


@given(
    st.lists(
        st.tuples(st.floats(-3, 3), st.floats(-3, 3), st.floats(-4, 1)), min_size=2, max_size=6
    )
)
def test_matches_quadrature_however_much_the_deviations_differ(candidates):
    offset, closeness, exponent = np.array(candidates).T
    mean, std = offset * 10 ** (closeness - 2), 10**exponent
    expected = [by_quadrature(mean, std, k) for k in range(len(mean))]
    assert wins(mean, std) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("count", [2, 3, 5, 20])
def test_ordinary_scores_are_integrated_far_more_finely(count):
    random = np.random.default_rng(count)
    for _ in range(5):
        mean, std = random.normal(0, 0.5, count), random.lognormal(-1, 0.5, count)
        expected = [by_quadrature(mean, std, k) for k in range(count)]
        assert wins(mean, std) == pytest.approx(expected, abs=3e-5)


@pytest.mark.parametrize("wide", [1.0, 1000.0])
@pytest.mark.parametrize("count", [500, 10_000])
def test_one_candidate_against_a_crowd_whose_best_score_is_nearly_certain(count, wide):
    mean, std = np.zeros(count), np.ones(count)
    mean[0], std[0] = 3.5, 1 / wide
    assert wins(mean, std)[0] == pytest.approx(by_quadrature(mean, std, 0), abs=1e-3)
    mean[0], std[0] = 4.0, 0.03 / wide
    assert wins(mean, std)[0] == pytest.approx(by_quadrature(mean, std, 0), abs=1e-3)
    mean[0], std[0] = 0.0, 3 * wide
    assert wins(mean, std)[0] == pytest.approx(by_quadrature(mean, std, 0), abs=1e-3)


def test_matches_the_frequencies_of_100_000_draws():
    mean = np.array([0.0, 0.1, 0.1, -1.0, 0.098, 5.0, 0.05])
    std = np.array([0.2, 0.0, 0.002, 2.0, 0.01, 1.0, 0.0])
    mask = np.array([True, True, True, True, True, False, True])
    scores = np.where(mask, np.random.default_rng(0).normal(mean, std, (100_000, 7)), -np.inf)
    frequencies = np.bincount(scores.argmax(1), minlength=7) / 100_000
    chances = wins(mean, std, mask)
    assert chances.sum() == pytest.approx(1, abs=1e-12)
    assert (abs(frequencies - chances) <= 4 * np.sqrt(chances * (1 - chances) / 100_000)).all()


@pytest.mark.parametrize(
    ("mean", "std", "mask", "expected"),
    [
        ([3], [2], None, [1]),
        ([3], [0], None, [1]),
        ([1, 2, 2], [0, 0, 0], None, [0, 0.5, 0.5]),
        ([1, 2, 9], [0, 0, 0], [True, True, False], [0, 1, 0]),
        ([0, 0, 0], [0, 0, 1], None, [0.25, 0.25, 0.5]),
        ([1, 0], [0, 1], None, special.ndtr([1, -1])),
        ([1, 0], [3, 4], None, special.ndtr([0.2, -0.2])),
        ([1e6, 1e6, 0], [1e-20, 1e-17, 1], None, [0.5, 0.5, 0]),
        ([0, -9], [1, 1e9], [True, False], [1, 0]),
    ],
)
def test_closed_forms(mean, std, mask, expected):
    assert wins(mean, std, mask) == pytest.approx(expected, abs=1e-3)


def test_rows_of_a_batch_do_not_disturb_each_other():
    random = np.random.default_rng(1)
    mean, std = random.normal(size=(2, 3, 5)), 10 ** random.uniform(-3, 1, (2, 3, 5))
    alone = [wins(*row) for row in zip(mean.reshape(6, 5), std.reshape(6, 5), strict=True)]
    assert wins(mean, std).reshape(6, 5) == pytest.approx(np.array(alone), abs=1e-3)
