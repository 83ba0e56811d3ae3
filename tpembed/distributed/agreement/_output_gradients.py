"""Checking now and then that TP peers make the same loss of a model's outputs.

If they do not, each shard learns from another loss. No weight shows that, since the replicated ones are kept equal.
"""

from collections.abc import Iterable
from functools import partial
from itertools import count

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import Variable

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._batches import comparable_tensors, far_apart, is_due
from tpembed.distributed.agreement._protocol import agree

_SKETCH, _TOLERANCE = 64, 0.05


class OutputGradients:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._calls = layout, count(1)
        self._sketches: dict[str, torch.Tensor] = {}

    def watch(self, outputs: Iterable[torch.Tensor]) -> None:
        """Call it with the outputs of each call that has gradients."""
        if is_due(call := next(self._calls)):
            for place, output in enumerate(outputs):
                # One with four dimensions may be a cache of this rank's heads.
                if output.grad_fn is not None and output.ndim != 4 and output.numel():
                    output.register_hook(partial(self._note, f"{call}.{place}"))

    @torch.no_grad()
    def _note(self, key: str, grad: torch.Tensor | None) -> None:
        for each in comparable_tensors(grad, Ranks.tp_peers(self._layout)):
            self._sketches[key] = _sketch(each)
            Variable._execution_engine.queue_callback(self._compare)

    def _compare(self) -> None:
        sketches, self._sketches = self._sketches, {}
        peers = Ranks.tp_peers(self._layout)
        if sketches and agree(peers, lambda: {key: each.tolist() for key, each in sketches.items()}, _differ):
            raise ValueError(
                "the gradient of the model's output differs between ranks "
                f"{dist.get_process_group_ranks(self._layout.group)}, which share its layers, so they computed "
                "different losses; give TP peers the same seed, from tpembed.data_rank(mesh), for any layer of your "
                "own and any random numbers in the loss, and gather samples over the replicas only"
            )


def _sketch(grad: torch.Tensor) -> torch.Tensor:
    """A few weighted sums, which differ by about as much as two whole gradients do."""
    rows = torch.atleast_2d(grad).flatten(0, -2)
    weights = torch.arange(rows.shape[1], dtype=torch.float64, device=grad.device).square().cos()
    sums = (rows @ weights.to(grad.dtype)).double()
    return F.pad(sums, (0, -len(sums) % _SKETCH)).view(-1, _SKETCH).sum(0)


def _differ(by_rank: dict[int, dict[str, list[float]]]) -> bool:
    first, *others = by_rank.values()
    return any(
        other.keys() != first.keys() or any(far_apart(first[key], other[key], _TOLERANCE) for key in first)
        for other in others
    )
