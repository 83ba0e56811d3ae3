"""Reading the checkpoints of release 0.1, which stored the two halves of a `gate_up_proj` as separate weights."""

from collections.abc import Container
from typing import Any

from tpembed.checkpoint._storage import _values
from tpembed.checkpoint._storage._reader import Reader

_GATE, _UP, _JOINED = "gate_proj.weight", "up_proj.weight", "gate_up_proj.weight"


def join_gate_and_up(reader: Reader, wanted: Container[str] | None = None) -> None:
    """Make the reader show each pair of halves as one weight, with one state in the optimizer.

    Args:
        wanted: The model's keys. A pair stays as it is unless its joined weight is among them. `None` joins all.
    """
    model = reader.index["model"]
    for prefix in [key.removesuffix(_GATE) for key in model if key.endswith(_GATE) and reader.version == 1]:
        gate, up, joined = (prefix + name for name in (_GATE, _UP, _JOINED))
        if up in model and (wanted is None or joined in wanted):
            model[joined] = _joined(reader, model.pop(gate), model.pop(up))
            for optimizer in reader.optimizers():
                _join_in_optimizer(reader, optimizer, gate, up, joined)


def _join_in_optimizer(reader: Reader, optimizer: dict[str, Any], gate: str, up: str, joined: str) -> None:
    """Halves whose states cannot be joined stay apart, so that loading the optimizer refuses them by name."""
    groups = {name: group for group in optimizer["groups"] for name in (gate, up) if name in group["params"]}
    first, second = (optimizer["state"].get(name, {}) for name in (gate, up))
    if len(groups) < 2 or groups[gate]["options"] != groups[up]["options"] or first.keys() != second.keys():
        return
    rows, columns = _shape(reader, reader.index["model"][joined])
    # Adafactor, for one, keeps statistics of a whole matrix.
    if any(_shape(reader, each) not in ([], [rows // 2, columns]) for each in first.values()):
        return
    groups[gate]["params"][groups[gate]["params"].index(gate)] = joined
    groups[up]["params"].remove(up)
    optimizer["state"][joined] = {
        key: _joined(reader, value, second[key]) if _shape(reader, value) else value for key, value in first.items()
    }


def _shape(reader: Reader, value: Any) -> list[int]:
    name = _values.tensor_name(value)
    return [] if name is None else reader.index["tensors"][name]["shape"]


def _joined(reader: Reader, *halves: Any) -> dict[str, str]:
    return {"tensor": reader.join([each["tensor"] for each in halves])}
