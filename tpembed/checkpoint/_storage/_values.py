"""Python values as JSON, in place of pickle. Every JSON object has one key, which names a type from a fixed list."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from tpembed.checkpoint._storage._limits import MAX_NESTING

_COLLECTIONS: dict[type, str] = {tuple: "tuple", torch.Size: "tuple", set: "set"}
# MultiStepLR keeps its milestones in a Counter.
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "dict", defaultdict: "dict", Counter: "counter"}


def encode(value: Any, where: str, add_tensor: Callable[[str, torch.Tensor], str], depth: int = 0) -> Any:
    """Encode `value` as JSON. `where` names it in errors. `add_tensor(where, tensor)` returns a stored name."""
    if depth > MAX_NESTING:
        raise ValueError(f"{where[:60]}... contains itself or is nested more than {MAX_NESTING} deep; flatten it")
    inner = partial(encode, add_tensor=add_tensor, depth=depth + 1)
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    kind = type(value)
    if kind is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor):
        return {"tensor": add_tensor(where, value)}
    if kind is np.ndarray and value.dtype.kind in "biufc":
        return {"ndarray": add_tensor(where, torch.from_numpy(value.copy()))}
    if kind is list or kind in _COLLECTIONS:
        members = sorted(value, key=repr) if kind is set else value
        items = [inner(item, f"{where}[{index}]") for index, item in enumerate(members)]
        return items if kind is list else {_COLLECTIONS[kind]: items}
    if kind in _MAPPINGS:
        pairs = [[inner(key, f"a key of {where}"), inner(item, f"{where}[{key!r}]")] for key, item in value.items()]
        return {_MAPPINGS[kind]: pairs}
    hint = "; pass its state_dict()" if hasattr(value, "state_dict") else ""
    raise TypeError(
        f"{where} is a {kind.__name__}, but a checkpoint holds only None, booleans, numbers, strings, bytes, "
        f"tensors, numeric arrays, and lists, tuples, sets and dicts of them{hint}"
    )


def decode(value: Any, read_tensor: Callable[[str], torch.Tensor], depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"the checkpoint holds a value that is nested more than {MAX_NESTING} deep")
    match value:
        case list():
            return [decode(item, read_tensor, depth + 1) for item in value]
        case {"dict": list(pairs)}:
            return dict(decode(list(pair), read_tensor, depth) for pair in pairs)
        case {"counter": list(pairs)}:
            return Counter(decode({"dict": pairs}, read_tensor, depth))
        case {"tuple": list(items)}:
            return tuple(decode(items, read_tensor, depth))
        case {"set": list(items)}:
            return set(decode(items, read_tensor, depth))
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"tensor": str(name)}:
            return read_tensor(name)
        case {"ndarray": str(name)}:
            return read_tensor(name).numpy()
        case dict():
            raise ValueError(f"the checkpoint holds a value of the unknown type {', '.join(value)}")
    return value


def tensor_name(value: Any) -> str | None:
    """The name of the stored tensor, if the encoded value is one."""
    return value.get("tensor") if isinstance(value, dict) else None
