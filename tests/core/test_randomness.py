import pytest
import torch

from lightning_bandits.core.randomness import KeyedDropout, Randomness


def test_arrays_and_tensors_are_one_stream_with_the_stated_chance():
    tensors, arrays = (Randomness(seeds, "test") for seeds in ([1, 2], [2]))
    for _ in range(3):
        assert torch.equal(
            tensors.normal(3, 900)[1:], torch.from_numpy(arrays.arrays.normal(3, 900))
        )
        kept = tensors.chance(0.3, 50_000)
        assert torch.equal(kept[1:], torch.from_numpy(arrays.arrays.chance(0.3, 50_000)))
        assert kept.double().mean(1).tolist() == pytest.approx([0.3, 0.3], abs=0.01)
        assert kept.all(0).double().mean() == pytest.approx(0.09, abs=0.01)


def test_keyed_dropout_keeps_its_share_with_no_link_between_rows_or_units():
    dropout = KeyedDropout(0.3, Randomness([5], "test"))
    masks = torch.cat([dropout.kept(4, 1, 5, by_unit=False) for _ in range(10_000)])
    entries = masks.flatten(1).double()
    assert entries.mean(0).tolist() == pytest.approx([0.7] * 20, abs=0.02)
    assert (entries.T.corrcoef() - torch.eye(20)).abs().max() < 0.04
