"""What a run needs from an environment."""

from abc import ABC, abstractmethod

from torch import Tensor

from lightning_bandits.core.problem import Problem
from lightning_bandits.core.types import Examples, Feedback, Rounds


class Environment(ABC):
    """A stream of rounds for each seed. It depends on the position alone, so a run resumes anywhere."""

    problem: Problem
    length: int | None = None
    """How many rounds there are, unless they never end."""
    window: int | None = None
    """The size of the training window, if the protocol fixes it."""

    @abstractmethod
    def offer(self, start: int, stop: int) -> Rounds:
        """Rounds `start` to `stop`, counted from 0."""

    @abstractmethod
    def respond(self, start: int, stop: int, action: Tensor) -> Feedback:
        """The outcome of the (S, B) choices in those rounds."""

    def initial_examples(self) -> Examples | None:
        """What the agent trains on before its first round."""
        return None

    def tally(self, start: int, stop: int, action: Tensor, feedback: Feedback) -> dict[str, Tensor]:
        """The batch's rows of the results table, as (S, rows) columns."""
        columns = {"action": action, "reward": feedback.reward}
        return columns if feedback.regret is None else columns | {"regret": feedback.regret}
