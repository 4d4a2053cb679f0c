"""The algorithm: choose, refit towards w_1, then update Z at the new weights."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_bandits.core.history import History
from lightning_bandits.core.networks.base import Network
from lightning_bandits.core.randomness import Randomness
from lightning_bandits.core.refit.base import Refit
from lightning_bandits.core.state import restore
from lightning_bandits.core.team import ALONE, Team
from lightning_bandits.core.types import Examples, Feedback, Rounds, Selection
from lightning_bandits.errors import BanditError
from lightning_bandits.explorers import Explorer

_ROUNDS_AT_ONCE = 512  # a large batch is scored in pieces that stay in cache, and that a team can share
_EXAMPLES_AT_ONCE = 4096


class Agent:
    """One learner per seed, all in one tensor program.

    `timing` says when Z takes in a played round: `after` the refit as in the paper, `before` it as in the
    paper's code, or by a `rebuild` from the whole history after each refit.
    """

    def __init__(
        self,
        network: Network,
        explorer: Explorer,
        refit: Refit | None,
        history: History,
        seeds: Sequence[int],
        timing: Literal["after", "before", "rebuild"] = "after",
        discount: float = 1.0,
        team: Team = ALONE,
    ) -> None:
        self.network, self.explorer, self.refit, self.history = network, explorer, refit, history
        self.timing, self.discount, self.team = timing, discount, team
        self.acting = network if refit is None else refit.acting
        self.seeds, self.device = list(seeds), network.weights[0].device
        self.random = Randomness(seeds, "select", self.device)
        self.rounds_seen = 0
        self._poison = torch.zeros((), device=self.device)  # turns NaN once a score is not finite

    def select(self, rounds: Rounds) -> Selection:
        """Choose in every round with the model held fixed. Nothing learned changes."""
        count, first = len(rounds), self.rounds_seen
        self.rounds_seen += count
        if count <= _ROUNDS_AT_ONCE:
            return self._choose(rounds, self.random)
        results = self._poison.new_zeros(2, len(self.seeds), count, dtype=torch.float64)
        self._choose_pieces(rounds, first, results)
        self.team.all_reduce(results)
        return Selection(results[0].long(), results[1])

    def observe(self, rounds: Rounds, action: Tensor, feedback: Feedback) -> None:
        examples = played_examples(rounds, action, feedback)
        self.fit(examples)
        self.update_posterior(examples)

    def fit(self, examples: Examples) -> None:
        """Add the examples to the history and refit the network."""
        if self.timing == "before":
            self._take_in(examples)
        if len(examples):
            self.history.append(examples)
        if self.refit is not None and len(self.history):
            self.refit.run(self.history, examples, self.team)

    def update_posterior(self, examples: Examples) -> None:
        if self.timing == "after":
            self._take_in(examples)
        elif self.timing == "rebuild":
            self.rebuild_posterior()

    def rebuild_posterior(self) -> None:
        """Sum Z afresh over the history, with features at the current weights."""
        self.explorer.forget(0)
        if len(self.history):
            self._add(self.history.everything())

    def probabilities(self, rounds: Rounds) -> Tensor:
        """(S, B, K): how likely `select` is to choose each candidate. Changes nothing."""
        return self.explorer.probabilities(self.acting, rounds, self.random.fork("probabilities"))

    def check(self) -> None:
        """Raise if the refit has diverged. It waits for the device, so call it between rounds."""
        if not math.isfinite(self._poison + sum(weight.sum() for weight in self.acting.weights)):
            raise self._diverged()

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.network.tensors(),
            "explorer": self.explorer.state_dict(),
            "refit": self.refit and self.refit.state_dict(),
            "history": self.history.state_dict(),
            "random": self.random.state_dict(),
            "rounds_seen": self.rounds_seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore(self.network.tensors(), state["network"])
        self.explorer.load_state_dict(state["explorer"])
        if self.refit is not None:
            self.refit.load_state_dict(state["refit"])
        self.history.load_state_dict(state["history"], self.device)
        self.random.load_state_dict(state["random"])
        self.rounds_seen = state["rounds_seen"]

    def _pieces(self, count: int, first: int) -> Iterator[tuple[slice, Randomness]]:
        """This member's pieces of a batch that starts at round `first`, each with a stream of its own."""
        for start in range(0, count, _ROUNDS_AT_ONCE)[self.team.share()]:
            yield slice(start, start + _ROUNDS_AT_ONCE), self.random.fork(first + start)

    def _choose_pieces(self, rounds: Rounds, first: int, results: Tensor) -> None:
        """Write this member's actions and deviations into the (2, S, B) results."""
        for part, random in self._pieces(len(rounds), first):
            chosen = self._choose(rounds[part], random)
            results[0, :, part] = chosen.action
            results[1, :, part] = math.nan if chosen.std is None else chosen.std

    def _choose(self, rounds: Rounds, random: Randomness) -> Selection:
        scores, std = self.explorer.scores(self.acting, rounds, random)
        scores = self._finite(scores)
        if rounds.mask is not None:
            scores = torch.where(rounds.mask, scores, -math.inf)
        if self.explorer.can_tie:
            scores = (scores == scores.amax(2, keepdim=True)) * (1 + random.uniform(*scores.shape[1:]))
        action = scores.argmax(2, keepdim=True)
        return Selection(action.squeeze(2), None if std is None else std.gather(2, action).squeeze(2))

    def _finite(self, scores: Tensor) -> Tensor:
        """Keep NaN from the argmax. On a GPU reading a value would stall the round, so `check` raises."""
        if not scores.is_cpu:
            self._poison += 0 * scores.sum()
            return scores.nan_to_num(-math.inf)
        if not math.isfinite(scores.sum()):
            raise self._diverged()
        return scores

    def _take_in(self, examples: Examples) -> None:
        if self.discount < 1:
            self.explorer.forget(self.discount)
        self._add(examples)

    def _add(self, examples: Examples) -> None:
        count, team = len(examples), self.team
        for start in range(0, count, _EXAMPLES_AT_ONCE):
            part = examples if count <= _EXAMPLES_AT_ONCE else examples[start : start + _EXAMPLES_AT_ONCE]
            if team.size > 1 and len(part) >= team.size:
                self.explorer.update(self.acting, part[team.share()], team)
            else:
                self.explorer.update(self.acting, part)

    def _diverged(self) -> BanditError:
        return BanditError(
            f"The refit diverged by round {self.rounds_seen:,}: the network's scores are NaN or infinite. "
            "Lower refit.rate, or scale the features and rewards."
        )


def played_examples(rounds: Rounds, action: Tensor, feedback: Feedback) -> Examples:
    """What can be learned from a batch: the played candidates whose reward is known."""
    if feedback.kept is None:
        return Examples(rounds.played(action), feedback.reward)
    # The one value that replay reads on the host, once per partition.
    counts = feedback.kept.sum(1, keepdim=True)
    wanted = torch.arange(1, int(counts.max()) + 1, device=counts.device).repeat(len(counts), 1)
    order = torch.searchsorted(feedback.kept.cumsum(1), wanted).clamp_(max=len(rounds) - 1)

    def pick(values: Tensor) -> Tensor:
        return torch.stack([own.index_select(0, rows) for own, rows in zip(values, order, strict=True)])

    return Examples(rounds.map(pick).played(pick(action)), pick(feedback.reward), wanted <= counts)
