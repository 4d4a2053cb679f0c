"""The paper's network for click logs: a projected user and an embedded item feed an MLP."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_bandits.features import Factor, FactorShape
from lightning_bandits.linalg import linear, take_rows
from lightning_bandits.losses import Loss
from lightning_bandits.networks.base import Dropout, Gradient
from lightning_bandits.networks.layers import Layer
from lightning_bandits.networks.mlp import MLP
from lightning_bandits.types import Examples, Rounds


class EmbeddingMLP(MLP):
    """`rounds.context` is the user, and `rounds.arms` holds item numbers."""

    def __init__(
        self,
        user: Layer,
        embedding: Tensor,
        layers: Sequence[Layer],
        item_features: Tensor,
        item_bias: Tensor | None,
    ) -> None:
        """`embedding` is (S, items, e) and `item_features` (items, f), where f may be 0.

        `item_bias` (S, items, 1) is one more weight of the last layer for each item. Its entry of M counts
        the item's observations, which is how the last layer's uncertainty knows that an item is new.
        """
        super().__init__(layers)
        self.user, self.embedding, self.item_features, self.item_bias = (
            user,
            embedding,
            item_features,
            item_bias,
        )
        self.weights = [
            *user.tensors(),
            embedding,
            *self.weights,
            *([] if item_bias is None else [item_bias]),
        ]
        self.layer_names = ["user", "item", *self.layer_names]

    def score(
        self, rounds: Rounds, layers: tuple[str, ...] = (), dropout: Dropout | None = None
    ) -> tuple[Tensor, list[Factor]]:
        items, context = _items(rounds), self.inputs(rounds)
        user = self.user.forward(context, None)
        output, hidden = self._climb(self._first_layer(user, items), None, dropout)
        joined = self._join(user, items) if "hidden1" in layers else user
        factors, slopes = self._factors([joined, *hidden], None, layers)
        if self.item_bias is not None:
            output = output + take_rows(self.item_bias, items).squeeze(3)
            if "output" in layers:
                factors.append(Factor(None, None, self.item_bias.shape[1], items))
        if "user" in layers or "item" in layers:
            assert slopes is not None
            for_user, for_item = self._pull(slopes)
            if "item" in layers:
                factors.insert(0, Factor(None, for_item, self.embedding.shape[1], items))
            if "user" in layers:
                factors[:0] = self.user.factors(context, for_user, None)
        return output, factors

    def feature_shapes(self, layers: tuple[str, ...]) -> list[FactorShape]:
        _, items, size = self.embedding.shape
        shapes = self.user.feature_shapes() if "user" in layers else []
        if "item" in layers:
            shapes.append(FactorShape(1, size, items, per_item=True))
        shapes += super().feature_shapes(tuple(name for name in layers if name in self._depths))
        if self.item_bias is not None and "output" in layers:
            shapes.append(FactorShape(1, 1, items, per_item=True))
        return shapes

    def gradient(
        self, examples: Examples, loss: Loss, scale: float, dropout: Dropout | None = None
    ) -> Gradient:
        items, context = _items(examples.rounds), self.inputs(examples.rounds)
        joined = self._join(self.user.forward(context, None), items)
        output, hidden = self._climb(self.layers[0].forward(joined, None), None, dropout)
        output = output.squeeze(2)
        if self.item_bias is not None:
            output = output + take_rows(self.item_bias, items).view_as(output)
        slopes = loss.slope(output, examples.reward).mul_(scale)
        gradients, first_slopes = self._descend([joined, *hidden], slopes, None, dropout)
        for_user, for_item = self._pull(first_slopes)
        gradients[:0] = (
            *self.user.backward(context, for_user, None)[0],
            _by_item(self.embedding, items, for_item),
        )
        if self.item_bias is not None:
            gradients.append(_by_item(self.item_bias, items, slopes))
        return gradients, output

    def _first_layer(self, user: Tensor, items: Tensor) -> Tensor:
        """The user's part and the item's part are each computed once and added, not once per pair."""
        first, size = self.layers[0], user.shape[3]
        if items.shape[1] * items.shape[2] < self.embedding.shape[1]:
            return first.forward(self._join(user, items), None)
        catalogue = torch.cat([self.embedding, self.item_features.expand(len(items), -1, -1)], 2)
        from_item = torch.bmm(catalogue, first.weight[:, :, size:].mT)
        assert first.bias is not None
        from_user = torch.baddbmm(first.bias, user.squeeze(2), first.weight[:, :, :size].mT)
        return take_rows(from_item, items).add_(from_user.unsqueeze(2))

    def _join(self, user: Tensor, items: Tensor) -> Tensor:
        parts = [user.expand(*items.shape, -1), take_rows(self.embedding, items)]
        if self.item_features.shape[1]:
            parts.append(self.item_features[items])
        return torch.cat(parts, 3)

    def _pull(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes of the projected user and of the embedding, from those of the first hidden layer."""
        size = self.embedding.shape[2]
        pulled = linear(slopes, self.layers[0].weight[:, :, : 2 * size].mT)
        return pulled[..., :size], pulled[..., size:]


def _items(rounds: Rounds) -> Tensor:
    assert rounds.arms is not None
    return rounds.arms


def _by_item(table: Tensor, items: Tensor, slopes: Tensor) -> Tensor:
    """Sum the examples' slopes into a tensor shaped like the (S, items, width) table."""
    slopes = slopes.reshape(*items.shape[:2], table.shape[2])
    return torch.zeros_like(table).scatter_add_(1, items.expand_as(slopes), slopes)
