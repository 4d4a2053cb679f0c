"""The decision log: one line of JSON for each decision, written when its reward arrives."""

import json
import os
from pathlib import Path

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.pending import Waiting

FORMAT = 1


class DecisionLog:
    """The file is opened for each write, so it can be rotated or read at any time."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self._append(b"")  # a path that cannot be written should fail now, and not at the first reward

    def write(self, decisions: list[Waiting], reward: float) -> None:
        self._append("".join(f"{json.dumps(_line(decision, reward))}\n" for decision in decisions).encode())

    def _append(self, lines: bytes) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                if (written := file.write(lines)) < len(lines):
                    os.ftruncate(file.fileno(), file.tell() - written)
                    raise OSError("there is no room for another line")
        except OSError as error:
            raise BanditError(f"Cannot write the decision log {self.path}: {error.strerror or error}.") from error


def _line(decision: Waiting, reward: float) -> dict[str, object]:
    offered, extras = decision.candidates, {"context": decision.context, "position": decision.place}
    return {
        "format": FORMAT,
        "id": decision.id,
        "time": decision.time,
        "candidates": list(map(str, range(offered))) if isinstance(offered, int) else offered,
        "item": decision.item,
        "propensity": decision.propensity,
        "reward": reward,
        **{key: value for key, value in extras.items() if value is not None},
    }
