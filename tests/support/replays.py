"""Making tiny models replay their layers. Without a GPU, a list of operators stands in for each CUDA graph."""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tpembed.models._decoder._replay import _trial
from tpembed.ops import _recording


class ListedOperators(TorchDispatchMode):
    """Like a graph, it runs no Python of tpembed's again, and writes each result to the memory that it had at first."""

    def __init__(self, device):
        super().__init__()
        self._listed = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(issubclass(each, DTensor) for each in types):
            return NotImplemented
        if operator is torch.ops.aten._local_scalar_dense.default or operator.namespace == "c10d":
            raise RuntimeError(f"{operator} cannot be captured")
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self._listed.append((operator, args, kwargs or {}, result))
        return result

    def capturing(self):
        return self

    def cut(self):
        listed, self._listed = self._listed, []

        def replay():
            for operator, args, kwargs, result in listed:
                with torch.autocast("cpu", enabled=False):
                    fresh = operator(*args, **kwargs)
                # The inputs and the outputs' gradients are written before a replay.
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if torch.is_tensor(old) and old is not new and "empty" not in operator.__name__:
                        old.data.copy_(new)

        return replay if listed else None

    @staticmethod
    def borrow(tensor):
        return tensor.detach()


@contextmanager
def replaying(device):
    """Yields a list that gets an item for each forward pass that is replayed."""
    replays, call = [], _recording.Recording.__call__
    with ExitStack() as stack:
        patch = stack.enter_context
        patch(mock.patch.object(_recording.Recording, "__call__", lambda *args: replays.append(1) or call(*args)))
        patch(mock.patch.object(_recording, "_BUCKET_BYTES", 4096))
        patch(mock.patch.object(_trial, "LEAST_HOST_SHARE", 0))
        if device == "cpu":
            trial = SimpleNamespace(measuring=nullcontext, favours_recording=lambda *_: True)
            patch(mock.patch.object(_trial, "Trial", lambda _: trial))
            patch(mock.patch.multiple(_recording, can_record=lambda _: True, _graph_series=ListedOperators))
        yield replays
