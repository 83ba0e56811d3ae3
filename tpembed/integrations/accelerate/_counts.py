"""An accelerator that counts each replica as one process, since TP peers share a batch and its results."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import accelerate
import torch
from accelerate.utils import recursively_apply

from tpembed.distributed.tensor._parts import whole
from tpembed.models._scope import attributes


class CountsReplicas(accelerate.Accelerator):
    """Counts, indices, gathers and sums are those of a job with one process for each replica.

    The first TP peer speaks for its replica, so all ranks get the same result even if peers pass different values.
    """

    # How many consecutive ranks count as one process.
    _peers = 1

    @property
    def num_processes(self) -> int:
        return self.state.num_processes // self._peers

    @property
    def process_index(self) -> int:
        return self.state.process_index // self._peers

    @property
    def is_last_process(self) -> bool:
        """True on one rank alone, as `is_main_process` is."""
        return self.state.is_last_process

    def on_process(self, function: Callable[..., Any] | None = None, process_index: int | None = None) -> Any:
        """Run a function on the first TP peer of the replica with this index."""
        if function is None:
            return partial(self.on_process, process_index=process_index)
        return super().on_process(function, process_index and process_index * self._peers)

    def gather(self, tensor: Any) -> Any:
        def of_first_peers(rows: torch.Tensor) -> torch.Tensor:
            return torch.cat(rows.tensor_split(self.state.num_processes)[:: self._peers])

        gathered = super().gather(recursively_apply(whole, tensor))
        return gathered if self._peers == 1 else recursively_apply(of_first_peers, gathered)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        # Copies change neither a mean nor a maximum.
        if reduction not in ("mean", "max") and self.state.process_index % self._peers:
            tensor = recursively_apply(_zeroed, tensor)
        return super().reduce(tensor, reduction, scale)

    def check_trigger(self) -> bool:
        with self._counting_ranks():
            return super().check_trigger()

    @contextmanager
    def profile(self, profile_handler: Any = None) -> Iterator[Any]:
        with ExitStack() as while_saving, super().profile(profile_handler) as profiler:
            yield profiler
            # A trace's file is named after `process_index`.
            while_saving.enter_context(self._counting_ranks())

    def _counting_ranks(self) -> AbstractContextManager[None]:
        """A context for the stock methods that must tell TP peers apart."""
        return attributes(self, _peers=1)


def _zeroed(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros that keep the tensor's graph, so that all peers can run a backward pass from the sum."""
    copy = tensor.clone()
    copy.detach().zero_()
    return copy
