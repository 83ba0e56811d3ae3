"""Argument checks that several operations share."""

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from tpembed.distributed._layout import Layout
from tpembed.ops import _dispatch
from tpembed.ops._dispatch import PLAIN_TYPES

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ID_DTYPES = (torch.int64, torch.int32)


def check_float(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_DTYPES:
        _check_dtype(name, tensor, FLOAT_DTYPES, "float16, bfloat16, float32 or float64")


def check_ids(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in PLAIN_TYPES or tensor.dtype not in _ID_DTYPES:
        _check_dtype(name, tensor, _ID_DTYPES, "int32 or int64")


def check_numbers(**settings: object) -> None:
    for name, value in settings.items():
        if isinstance(value, torch.Tensor):
            raise TypeError(f"{name} must be a number, not a tensor, which would get no gradient")


def check_same_device(name: str, tensor: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{name} and {other_name} must be on one device, not {tensor.device} and {other.device}")


def check_hidden_states(x: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor | None) -> None:
    """Check a layer's input `x` against the `weight` that multiplies it, and the device of its other parameters."""
    check_float("the input", x)
    device = x.device
    for parameter in (weight, *others):
        # A meta parameter would send the operator to its fake implementation, whose result is uninitialised.
        if parameter is not None and parameter.device != device:
            check_same_device("the input", x, "the weights", parameter)
    if x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"the input's last dimension must be {weight.shape[1]}, but its shape is {tuple(x.shape)}")


def check_table(name: str, table: torch.Tensor) -> None:
    check_float(name, table)
    if table.ndim != 2:
        raise ValueError(f"{name} must be a matrix, but its shape is {tuple(table.shape)}")


def check_padding(padding_idx: int | None, limit: int) -> None:
    """Check `padding_idx`. A negative one is refused: -1 means no padding in Paddle, but the last row in PyTorch."""
    if padding_idx is None:
        return
    if not isinstance(padding_idx, int) or padding_idx < 0:
        raise ValueError(f"padding_idx must be an integer that is not negative, or None for none, not {padding_idx!r}")
    if padding_idx >= limit:
        raise ValueError(f"padding_idx {padding_idx} is outside [0, {limit})")


def checked_shard(
    name: str, parameter: torch.Tensor, shape: tuple[int, ...], dim: int | None, layout: Layout
) -> torch.Tensor:
    """This rank's shard of `parameter`, checked because a tie, assignment or parametrization may have replaced it."""
    if layout.size > 1 and dim is not None and isinstance(parameter, DTensor) and _is_whole(parameter):
        # As a parametrization's result may be.
        parameter = parameter.redistribute(placements=[Shard(dim)])
    shard = layout.unwrap(parameter)
    check_shard(name, parameter, shard, shape, dim, layout)
    return shard


def _is_whole(parameter: DTensor) -> bool:
    placements = parameter._spec.placements
    return len(placements) == 1 and type(placements[0]) is Replicate


def check_shard(
    name: str, parameter: torch.Tensor, shard: torch.Tensor, shape: tuple[int, ...], dim: int | None, layout: Layout
) -> None:
    dim = dim if layout.size > 1 else None
    if parameter.shape == shape and (dim is None or shard.shape[dim] == layout.span(shape[dim])[1]):
        return
    split = "" if dim is None else f", split over {layout.size} ranks along dimension {dim}"
    raise ValueError(
        f"{name} must have the shape {shape}{split}, but it has {tuple(parameter.shape)}, with {tuple(shard.shape)} "
        "here; a plain tensor cannot replace a sharded one. Tie it only to a layer with the same mesh, and set its "
        "values with load_state_dict or within tpembed.whole_weights(module)"
    )


def check_fp8_device(device: torch.device) -> None:
    if device.type == "cuda" and (capability := _dispatch.compute_capability(device)) < (8, 9):
        raise NotImplementedError("fp8 needs a GPU of compute capability 8.9 or more, not {}.{}".format(*capability))


def check_in_range(name: str, ids: torch.Tensor, valid: torch.Tensor, limit: int) -> None:
    """Raise `IndexError` unless all ids are `valid`. A GPU asserts on the device, to avoid a host synchronization."""
    if ids.is_cuda:
        torch._assert_async(valid.all(), f"tpembed: a {name} is outside [0, {limit})")
    elif not valid.all():
        raise IndexError(f"{name} {int(ids[~valid][0])} is outside [0, {limit})")


def _check_dtype(name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], described: str) -> None:
    if not isinstance(tensor, torch.Tensor) or isinstance(tensor, DTensor):
        raise TypeError(f"{name} must be a plain tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {described}, not {tensor.dtype}")
