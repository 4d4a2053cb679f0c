"""Agents that `PlugTS.save` wrote in formats 1 and 2, and the learners in a store of schema 1."""

import json
import math
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

Tree = dict[str, Any]

_POSITION_GROUPS = 12


# From format 1 to 2

_OPTIONS_ADDED_IN_FORMAT_2 = {
    "max_gap": None,
    "item_key": None,
    "item_effects": False,
    "learn_head": False,
    "output": "<the head's own>",  # In format 1, the head's output was always the score.
    "returns": "auto",
    "log_inputs": False,
    "model_version": None,
    "sync_every": 1.0,
    "store_timeout": 2.0,
    "on_store_error": "raise",
}


def agent_1_to_2(old: Tree) -> Tree:
    return {
        "variant": old["variant"],
        "options": old["options"] | _OPTIONS_ADDED_IN_FORMAT_2,
        "learner": _learner_from_format_1(old["learner"], old["options"]),
        "ledger": _ledger_from_format_1(old["pending"]),
        "random": old["random"],
    }


def _learner_from_format_1(learner: Tree, options: Tree) -> Tree:
    """Format 1 held the state of a training agent, with a leading axis for its one seed."""
    agent = learner["agent"]
    weights = _without_seed_axis(agent["network"])
    learned = None
    if learner["example"] is not None:
        learned = {
            "precision": agent["explorer"]["precision"],
            "refit": _refit_from_format_1(agent["refit"]),
            "shown": _pack_rows({}, []),
            "shown_count": 0,
            "places": _effects_without_rewards(logistic=options["loss"] == "logistic"),
        }
    return {
        "names": learner["names"],
        "weights": weights,
        "fingerprint": _checksum(weights),
        "example": learner["example"],
        "history": _history_from_format_1(agent["history"]),
        "since_rebuild": learner["since_rebuild"],
        "learned": learned,
    }


def _refit_from_format_1(refit: Tree | None) -> Tree | None:
    if refit is None:
        return None
    solver = refit["solver"]
    return {
        "exact": None,  # Format 1 kept no master copies of the weights.
        "start": _without_seed_axis(solver["start"]),
        "means": _without_seed_axis(solver["means"]),
        "squares": _without_seed_axis(solver["squares"]),
        "steps": solver["steps"],
        "random": solver["random"],
        "unfitted": refit["unfitted"],
    }


def _history_from_format_1(history: Tree) -> Tree:
    """Format 1 held a ring buffer of (1, rows, 1, ...) columns, and the index of its oldest row."""
    columns = history["columns"]
    if not columns:
        return _pack_rows({}, [])
    shift = -int(history["oldest"])
    inputs = {}
    for key, values in columns.items():
        field, dot, name = key.partition(".")
        if field == "candidates":
            inputs[name if dot else None] = values[0, :, 0].roll(shift, 0)
    return _pack_rows(inputs, columns["reward"][0].roll(shift).tolist())


def _ledger_from_format_1(pending: Tree) -> Tree:
    count = len(pending["columns"]["id"])
    inputs: dict[Any, Tensor] = {}
    if count:
        rows = pending["rows"]
        inputs = rows if isinstance(rows, dict) else {None: rows}
    added_columns = {
        "slate": [None] * count,
        "inputs": [None] * count,
        "action": [None] * count,
        "greedy": [True] * count,
        "cost": [0.0] * count,
    }
    return {
        "pending": {
            "columns": pending["columns"] | added_columns,
            "rows": _pack_rows(inputs, [math.nan] * count),
        },
        "totals": {
            "decisions": count,
            "non_greedy": 0,
            "cost": 0.0,
            "observed": 0,
            "expired": 0,
            "rewards": 0,
            "reward": 0.0,
        },
    }


def _pack_rows(inputs: dict[Any, Tensor], rewards: list[float]) -> Tree:
    """Return rows as format 2 holds them: the bytes of each row's inputs, one after another."""
    count = len(rewards)
    fields = []
    byte_columns = [np.zeros((count, 0), np.uint8)]
    for name, values in inputs.items():
        if values.dtype in (torch.float16, torch.bfloat16):
            values = values.float()
        array = np.ascontiguousarray(values.numpy())
        fields.append((name, array.dtype.str, array.shape[1:]))
        byte_columns.append(array.reshape(count, math.prod(array.shape[1:])).view(np.uint8))
    return {
        "form": torch.zeros(count, dtype=torch.int32),
        "forms": [tuple(fields)] if count else [],
        "bytes": torch.tensor(np.concatenate(byte_columns, axis=1).ravel()),
        "rewards": torch.tensor(rewards, dtype=torch.float64),
        "items": None,
        "places": torch.zeros(count, dtype=torch.int32),
    }


def _without_seed_axis(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor[0] for tensor in tensors]


def _checksum(weights: list[Tensor]) -> int:
    checksum = 0
    for tensor in weights:
        data = tensor.flatten().contiguous().view(torch.uint8)
        checksum = zlib.crc32(data.numpy().data, checksum)
    return checksum


# From format 2 to 3


def agent_2_to_3(old: Tree) -> Tree:
    """Format 3 tracks a decision through its window, and has effects for segments and features."""
    options = _options(old["options"])
    learner = learner_from_format_2(old["learner"], options)
    ledger = old["ledger"]
    columns = ledger["pending"]["columns"]
    count = len(columns["id"])
    totals = ledger.get("totals", {})  # An agent with a store had none of its own.
    counted = totals.get("rewards", 0)
    history = learner["history"]["rows"]
    return {
        "variant": old["variant"],
        "options": options,
        "learner": learner,
        "store": {
            "shared": shared_state(
                totals.get("observed", 0),
                totals.get("expired", 0),
                {
                    options["model_version"] or learner["identity"]: (
                        counted,
                        totals.get("reward", 0),
                    )
                },
                saw_negative=bool((history["rewards"] < 0).any()),
            ),
            "last_number": 0,
            "made": {
                "decisions": totals.get("decisions", count),
                "non_greedy": totals.get("non_greedy", 0),
                "cost": totals.get("cost", 0.0),
            },
            "open": _decisions(ledger["pending"], options["model_version"] or learner["identity"]),
            "closed": {"columns": "{}", "rows": _no_rows()},
            "own_ids": "\n".join(map(str, columns["id"])),
            "digests": [],
        },
        "bookmark": ledger.get("store"),
        "ids": [],
        "random": old["random"],
    }


def learner_from_format_2(old: Tree, options: Tree) -> Tree:
    """Return a learner's state, given the options that learned state depends on."""
    rows = rows_from_format_2(old["history"])
    count = len(rows["rewards"])
    learned = old["learned"] or {}
    logistic = options["loss"] == "logistic"
    if options["item_effects"]:
        effects = learned.get("effects") or _effects_without_rewards(logistic)
        total = max(count, effects["_count"])
        state = {
            "effects": _effects(effects),
            "counts": _item_counts(effects, old["history"], total),
            "largest_reward": learned.get("largest_reward", 1.0),
            "output_changes": [0.0, 0],
        }
    else:
        total = count
        unrewarded = rows_from_format_2(learned["shown"], True) if learned else _no_rows()
        state = {
            "precision": learned.get("precision"),
            "refit": learned.get("refit"),
            "corrected": [],
            "unrewarded": {"rows": unrewarded, "total": len(unrewarded["rewards"]), "whole": False},
            "unrewarded_count": learned.get("shown_count", 0),
            "positions": _effects(learned.get("places") or _effects_without_rewards(logistic)),
        }
    return {
        "identity": f"{old['fingerprint']:08x}",
        "ranker": {"names": old["names"], "weights": old["weights"], "example": old["example"]},
        "learned": state,
        # Format 2 did not note which rows were from a warm start, or whether any had left.
        "history": {"rows": rows, "total": total, "whole": not learned},
        "other_rows": int(bool(learned)),
        "since_rebuild": old["since_rebuild"],
        "earlier": {},
    }


def rows_from_format_2(old: Tree, trained_on: bool = False) -> Tree:
    """Return observations with their sizes, and without the labels that format 2 lacked."""
    sizes = [
        sum(np.dtype(dtype).itemsize * math.prod(shape) for _, dtype, shape in schema)
        for schema in old["forms"]
    ]
    count = len(old["rewards"])
    nothing = [None] * count
    labels = {"items": old["items"] or nothing, "contexts": nothing}
    return {
        "schemas": old["forms"],
        "schema_numbers": old["form"],
        "sizes": torch.tensor(sizes, dtype=torch.int32)[old["form"].long()],
        "bytes": old["bytes"],
        "rewards": old["rewards"],
        "positions": old["places"],
        "trained_on": torch.full((count,), trained_on),
        "labels": json.dumps(labels | {"ids": nothing, "versions": nothing}),
    }


def shared_state(
    observed: int, expired: int, rewards: dict[str, tuple[int, float]], saw_negative: bool
) -> Tree:
    """Return a store's state, given the count and the sum of the rewards under each version."""

    def tally(count: int, total: float) -> list[Any]:
        return [count, float(total), 0.0, 0, 0.0, count]

    counts = dict.fromkeys(("retracted", "withdrawn", "repeated", "late"), 0)
    counts |= {"observed": observed, "expired": expired}
    counts |= {"counted": observed + expired, "silent": expired}
    overall = [sum(pair[part] for pair in rewards.values()) for part in (0, 1)]
    return {
        "totals": {
            "counts": counts,
            "range": [0.0, 0.0],
            "overall": tally(int(overall[0]), overall[1]),
            "treated": tally(0, 0.0),
            "holdout": tally(0, 0.0),
            "recent": [],
            "versions": {version: tally(*pair) for version, pair in rewards.items() if pair[0]},
        },
        "seconds_late": [],
        "decisions_late": [],
        "closed_through": 0.0,
        "saw_negative": saw_negative,
    }


def _effects_without_rewards(logistic: bool) -> Tree:
    """Return the prior of the effects, as format 2 holds it."""
    residual = torch.tensor([0.0] * 13 + [1.0], dtype=torch.float64)
    return {
        "logistic": logistic,
        "features": 0,
        "slots": [],
        "table": torch.zeros(1, 19, dtype=torch.float64),
        "spread": 0.25,
        "feature_spread": 0.0,
        "_reduced": torch.zeros(14, 14, dtype=torch.float64),
        "_unit": 1.0,
        "_rows": 0.0,
        "_feature_squares": 0.0,
        "_feature_rows": 0,
        "_count": 0,
        "_block_start": 0,
        "_due": 1,
        "_residual": residual,
        "_root": torch.zeros(0, 0, dtype=torch.float64),
        "noise": 1.0,
    }


def _options(old: Tree) -> Tree:
    """The old defaults become the new ones. A file does not say whether they were chosen."""
    new = old | {"segments": [], "holdout": 0.0}
    changed_defaults = {
        "max_pending": (10_000, None),
        "expire_after": (None, 600.0),
        "default_reward": (None, "auto"),
        "seed": (0, None),
    }
    for name, (old_default, new_default) in changed_defaults.items():
        if old[name] == old_default:
            new[name] = new_default
    if old["item_effects"]:  # These had no effect, and are now refused.
        new |= {"refit_every": 32, "refit_rate": 0.0001}
    return new


def _decisions(pending: Tree, version: str) -> Tree:
    """Every pending decision gets a whole window, since by default it had no time limit."""
    columns = dict(pending["columns"])
    count = len(columns["id"])
    columns["position"] = columns.pop("place")
    columns["version"] = [version] * count
    columns["opened"] = [1 + place / 1e6 for place in range(count)]
    text = json.dumps(columns, default=Tensor.tolist)
    return {"columns": text, "rows": rows_from_format_2(pending["rows"])}


def _no_rows() -> Tree:
    empty = torch.zeros(0, dtype=torch.int32)
    columns = {"form": empty, "bytes": empty.byte(), "rewards": empty.double(), "places": empty}
    return rows_from_format_2(columns | {"forms": [], "items": None})


def _effects(old: Tree) -> Tree:
    """Format 2 had rows (x, r) with fixed columns, in units that grew with the discount."""
    unit = old["_unit"]
    table = old["table"]
    weight, _, prior, trained_weight, trained_sum = (table[:, :5] / unit).T
    width = 1 + _POSITION_GROUPS + old["features"]
    order = torch.arange(width + 1).roll(1)
    names: list[Any] = [("\0constant", "")]
    names += [("\0position", str(group)) for group in range(1, _POSITION_GROUPS + 1)]
    names += [("\0head", index) for index in range(old["features"])]
    mean_square = old["_feature_squares"] / max(old["_feature_rows"], 1)
    reach = [0.0, 0.0] + [4 * mean_square] * bool(old["features"])
    strengths = [((0, 2), old["feature_spread"] * mean_square)] if mean_square else []

    notes = torch.zeros(len(table), 11, dtype=torch.float64)
    notes[:, 0] = old["_block_start"]
    notes[:, 2] = 1.0
    notes[:, 3] = trained_weight
    notes[:, 4] = trained_sum
    root = torch.zeros(width + 1, old["features"], dtype=torch.float64)
    root[width + 1 - old["features"] :] = old["_root"]
    return {
        "terms": {
            "context": _columns(names[:1], [0.0]),
            "features": _columns(names, reach),
            "pairs": [(0, place) for place in range(width)],
            "sightings": [],
            "first_item": [],
            "rows_seen": 0,
        },
        "priors": {"local": {0: old["spread"]}, "shared": strengths},
        "items": old["slots"],
        "tables": {
            "grams": weight[:, None, None],
            "sums": table[:, None, 5:][:, :, order] / unit,
            "variances": torch.where(prior > 0, 1 / prior, old["spread"])[:, None],
            "evidence": torch.zeros(len(table), 2, 1, dtype=torch.float64),
            "notes": notes,
        },
        "system": old["_reduced"][order][:, order] / unit,
        "total_evidence": torch.zeros(2, 1, dtype=torch.float64),
        "weighted_count": old["_rows"] / unit,
        "count": old["_count"],
        "block_start": old["_block_start"],
        "block_end": old["_due"],
        "next_to_revisit": 0,
        "touched": [],
        "drift": 0.0,
        "noise": old["noise"],
        "residual_map": old["_residual"][order],
        "root": root * math.sqrt(unit),
        "local_variances": torch.tensor([old["spread"]], dtype=torch.float64),
    }


def _columns(names: list[Any], reach: list[float]) -> Tree:
    """Format 2 neither centred its columns nor limited them."""
    count = len(names)
    return {"names": names, "centres": [0.0] * count, "reach": reach, "limits": [math.inf] * count}


def _item_counts(effects: Tree, history: Tree, time: int) -> Tree:
    """Format 2 counted no offers, so showings stand in. The rewards come from the history."""
    items = effects["slots"]
    table = np.zeros((len(items) + 1, 11))
    old = effects["table"].numpy()
    table[1:, 0] = old[1:, 1]
    table[1:, [2, 7, 8]] = time, np.nan, 1
    table[1:, 9:] = old[1:, 3:5] / effects["_unit"]
    numbers = {str(item): number for number, item in enumerate(items, start=1)}
    for item, reward in zip(history["items"] or [], history["rewards"].tolist(), strict=False):
        if item in numbers:
            table[numbers[item], 3:5] += 1, reward
    return {"items": items, "table": torch.tensor(table)}
