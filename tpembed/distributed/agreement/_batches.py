"""Checking now and then that TP peers pass the same batch. Different ones would be mixed up, with no error."""

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._checksum import checksum
from tpembed.distributed.agreement._protocol import agree

# A check makes the host wait for the device. So it runs at the first few calls, and then rarely.
_FIRST_CALLS, _PERIOD = 4, 128
# Floating-point inputs may come from kernels that are not deterministic, so a few values are compared roughly.
_SAMPLES, _TOLERANCE = 32, 0.1
# Few kernels come before a model's own input, and the noise that users add to it may be small.
_TOLERANCE_IN_TRAINING = 0.01
# Up to this many ids, a copy to the host takes less time than launching the checksum's kernels.
_MOST_TO_COPY = 1 << 18
SAME_BATCHES = (
    "split and seed the data by tpembed.data_rank(mesh), which gives a DistributedSampler's rank and num_replicas, or "
    "read from the loader that accelerator.prepare returns. Seed any random numbers that the model draws, and any "
    "noise that you add to its input, by data_rank too"
)


def is_due(call: int) -> bool:
    """Whether to check at the call with this number, from 1: at 1, 2, 3, 4, 8, 16, 32, 64, 128, 256, 384 and so on."""
    return call <= _FIRST_CALLS or call % _PERIOD == 0 or call.bit_count() == 1


class Calls(Counter[bool]):
    """Counts calls with and without gradients apart, since training and evaluation have a loader each."""

    def next_is_due(self) -> bool:
        self[mode := torch.is_grad_enabled()] += 1
        return is_due(self[mode])


@torch.compiler.disable
@torch.no_grad()
def check_same_batch(inputs: Any, layout: Layout, trains_a_model: bool = False) -> None:
    """Raise on all TP peers if they have different tensors in `inputs`, which may be nested."""
    _check(inputs, Ranks.tp_peers(layout), trains_a_model)


def comparable_tensors(inputs: Any, peers: Ranks) -> list[torch.Tensor]:
    return [each for each in _leaves(inputs) if _has_values(each)] if _can_compare(peers) else []


def _can_compare(peers: Ranks) -> bool:
    # A dispatch mode may be tracing, or counting operators.
    return not (peers.size == 1 or peers.capturing() or torch._C._len_torch_dispatch_stack())


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        # A dict that was made from a set has another order in each process.
        value = [value[key] for key in sorted(value, key=str)]
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


def _check(inputs: Any, peers: Ranks, trains_a_model: bool = False) -> None:
    if not same_on_all(inputs, peers, trains_a_model):
        raise ValueError(
            f"ranks {dist.get_process_group_ranks(peers.groups[0])} share the model's layers but got different "
            f"batches; {SAME_BATCHES}"
        )


def same_on_all(inputs: Any, peers: Ranks, trains_a_model: bool = False) -> bool:
    """Whether the ranks have the same tensors in `inputs`, apart from rounding."""
    if not _can_compare(peers):
        return True
    tensors, tolerance = comparable_tensors(inputs, peers), _TOLERANCE_IN_TRAINING
    if not trains_a_model:
        # Beside ids, floating-point tensors may be a cache of this rank's heads.
        tensors, tolerance = [each for each in tensors if not each.is_floating_point()] or tensors, _TOLERANCE

    def describe() -> dict[str, Any]:
        exact = [_digest(each.long()) for each in tensors if not each.is_floating_point()]
        rough = [
            each.flatten()[:: max(each.numel() // _SAMPLES, 1) | 1] for each in tensors if each.is_floating_point()
        ]
        return {"exact": [exact, [each.shape for each in tensors]], "rough": [each.tolist() for each in rough]}

    def compare(by_rank: dict[int, dict[str, Any]]) -> bool:
        first, *others = by_rank.values()
        return all(
            other["exact"] == first["exact"]
            and not any(far_apart(*pair, tolerance) for pair in zip(first["rough"], other["rough"], strict=False))
            for other in others
        )

    return agree(peers, describe, compare)


def _digest(ids: torch.Tensor) -> int:
    return int(checksum(ids)) if ids.numel() > _MOST_TO_COPY else zlib.crc32(ids.numpy(force=True).tobytes())


def _has_values(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor:
        return False
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_complex() or is_wrapped)


def far_apart(ours: list[float], theirs: list[float], tolerance: float) -> bool:
    first, second = torch.tensor([ours, theirs], dtype=torch.float64, device="cpu")
    return bool((first - second).norm() > tolerance * first.norm())


def checked_ids(ids: torch.Tensor, layout: Layout) -> torch.Tensor:
    """In compiled code, `ids` by way of an operator that compares them when a check is due."""
    return _checked_ids(ids, layout.group.group_name)


_compiled_calls: Counter[str] = Counter()


def restart_compiled_checks(layout: Layout) -> None:
    """For a new embedding, whose first calls would otherwise be counted on from those of earlier ones."""
    if layout.size > 1:
        _compiled_calls[layout.group.group_name] = 0


@torch.library.custom_op("tpembed::checked_ids", mutates_args=())
def _checked_ids(ids: torch.Tensor, group_name: str) -> torch.Tensor:
    _compiled_calls[group_name] += 1
    if is_due(_compiled_calls[group_name]):
        _check([ids], Ranks((dist.distributed_c10d._resolve_process_group(group_name),), ids.device))  # type: ignore[arg-type]
    return ids.clone()


_checked_ids.register_fake(lambda ids, group_name: torch.empty_like(ids))
