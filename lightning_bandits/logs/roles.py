"""Finding which column of a user's log holds the item, the click and so on."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_bandits.errors import BanditError
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.tables.cells import find_column, listed, name_key

USUAL_NAMES = {
    "item": "item itemid action actionid arm armid article articleid product productid ad adid shown"
    " shownitem chosen chosenitem",
    "click": "click clicks clicked isclick isclicked",
    "reward": "reward",
    "propensity": "propensity propensities propensityscore pscore probability prob actionprob"
    " actionprobability loggingprob loggingprobability",
    "candidates": "candidates candidateids candidateitems pool actions arms",
    "time": "time timestamp datetime date ts eventtime createdat",
}


@dataclass(frozen=True)
class Roles:
    """Names of columns. Exactly one of `click` and `reward` is set."""

    item: str
    click: str | None
    reward: str | None
    propensity: str | None
    candidates: str | None
    time: str | None

    def columns(self) -> dict[str, str]:
        return {role: name for role, name in vars(self).items() if name is not None}


def usual_columns(names: Sequence[str], role: str) -> list[str]:
    return [name for name in names if name_key(name).replace("_", "") in USUAL_NAMES[role].split()]


def find_roles(names: Sequence[str], format: LogFormat, path: str) -> Roles:
    found = {role: find_column(names, wanted) for role in USUAL_NAMES if (wanted := getattr(format, role))}
    others = [*format.ignore, *(format.user_features or []), *(format.item_features or [])]
    taken = {name_key(name) for name in [*found.values(), *others]}
    free = [name for name in names if name_key(name) not in taken]
    outcomes = {"click", "reward"}
    settled = found.keys() | (outcomes if outcomes & found.keys() else set())
    for role in [role for role in USUAL_NAMES if role not in settled]:
        matches = usual_columns(free, role)
        if len(matches) > 1:
            raise BanditError(f"In {path} the {role} could be any of {listed(matches)}. Set --data.{role}.")
        if matches:
            found[role] = matches[0]
    if outcomes <= found.keys():
        raise BanditError(
            f"{path} has both a click, {found['click']!r}, and a reward, {found['reward']!r}."
            " Choose one with --data.click or --data.reward."
        )
    for role, present in (("item", "item" in found), ("click", outcomes & found.keys())):
        if not present:
            raise BanditError(
                f"Cannot tell which column of {path} holds the {role}. Name it with --data.{role}."
                f" The columns are {listed(names)}."
            )
    return Roles(found.pop("item"), *(found.get(role) for role in list(USUAL_NAMES)[1:]))
