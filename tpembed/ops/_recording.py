"""Both passes of a function, captured once as CUDA graphs and then replayed, which takes the host almost no time.

A recording is a list of steps for each pass. Most are graphs. Between them stand the things that a graph must not hold:

| Step                            | Why the host does it                                                          |
| ------------------------------- | ----------------------------------------------------------------------------- |
| Start a collective, or await it | It goes through the process group, whatever that is, as in any other call.    |
| Copy some gradients out         | The caller may keep them, and the next replay overwrites the graphs' memory.  |
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from tpembed.distributed._collectives import refuse_second_derivative
from tpembed.distributed._recorded import Collective, noting_collectives
from tpembed.distributed.tensor._autograd import with_spec

Tensor = torch.Tensor
# The gradients that have been copied out so far, by their arguments' positions.
_Found = dict[int, Tensor]
# It takes those, and the collectives that are under way.
_Step = Callable[[_Found, dict[object, Any]], object]

# Gradients are copied out once they have this many bytes, so that the graphs' memory never holds them all.
_BUCKET_BYTES = 128 << 20


def can_record(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.version.hip is None


def _graph_series(device: torch.device) -> Any:
    from tpembed_kernels.runtime.graphs import GraphSeries

    return GraphSeries(device)


def values_of(tensor: Tensor) -> Tensor:
    """This rank's part, without an autograd node."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


class Recording:
    """`function(*inputs, *parameters)`, which returns tensors. Making a recording runs nothing on the GPU.

    Each call copies its inputs in and its results out. Parameters are read in place, so every call must have the same.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> None:
        device = inputs[0].device
        self._graphs, self._pending = _graph_series(device), None
        tape = _Tape(self._graphs)
        with _as_one_thread_without_cached_casts(), self._graphs.capturing(), noting_collectives(tape.note):
            self._inputs = [torch.empty_like(values_of(each)) for each in inputs]
            values = (*self._inputs, *map(values_of, parameters))
            pairs = enumerate(zip(values, (*inputs, *parameters), strict=True))
            with torch.autograd.graph.saved_tensors_hooks(tape.save, lambda each: each):
                outputs = function(*[_stand_in(*pair, partial(tape.take_gradient, at)) for at, pair in pairs])
            self._outputs, self._forward = [each.detach() for each in outputs], tape.finish()
            self._trains = [each.requires_grad for each in outputs]
            trained = [each for each in outputs if each.requires_grad]
            self._gradients = [torch.empty_like(each) for each in trained]
            # What is saved then keeps its memory, for a caller who passes through the graph twice.
            with torch.autocast(device.type, enabled=False):
                torch.autograd.backward(trained, self._gradients, retain_graph=True)
            self._backward = tape.finish()
        # Autograd must not hear of what the passes leave alone, such as an adapter that is not active.
        self._differentiated = sorted(tape.differentiated)
        self._is_saved = [values_of(each).untyped_storage().data_ptr() in tape.saved for each in parameters]

    def is_free(self) -> bool:
        """Whether no earlier call can still have a backward pass, which would need the activations as they are."""
        return self._pending is None or self._pending.expired()

    def __call__(self, inputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> tuple[Tensor, ...]:
        tensors, saved = (*inputs, *parameters), list(compress(parameters, self._is_saved))
        return _Replay.apply(self, list(inputs), saved, *[tensors[at] for at in self._differentiated])


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recording: Any, inputs: list[Tensor], saved: list[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        # Autograd frees this with the saved tensors. The context lives on with a loss that the user keeps.
        ticket: Any = torch.empty(1, device="cpu")
        ticket.recording, recording._pending = recording, StorageWeakRef(ticket.untyped_storage())
        # Early, so that the GPU need not wait for the rest.
        _copy(recording._inputs, [values_of(each) for each in inputs])
        _play(recording._forward)
        # The backward pass reads this memory, even if a parameter has been given other data by then.
        ticket.storages = [values_of(each).untyped_storage() for each in saved]
        ctx.save_for_backward(ticket, *saved)
        ctx.addresses = [each.data_ptr() for each in ticket.storages]
        ctx.specs = [each._spec if isinstance(each, DTensor) else None for each in tensors]
        ctx.set_materialize_grads(False)
        outputs = _copies(recording._outputs)
        ctx.mark_non_differentiable(*(each for at, each in enumerate(outputs) if not recording._trains[at]))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a tpembed layer")
        ticket = ctx.saved_tensors[0]
        if [each.data_ptr() for each in ticket.storages] != ctx.addresses:
            raise RuntimeError("a weight's storage was resized between the passes; parallelize with cuda_graphs=False")
        recording, unused = ticket.recording, []
        for target, grad in zip(recording._gradients, compress(grads, recording._trains), strict=True):
            unused.append(target) if grad is None else target.copy_(grad)
        if unused:
            torch._foreach_zero_(unused)
        found = _play(recording._backward)
        pairs = zip(recording._differentiated, ctx.specs, strict=True)
        return None, None, None, *[found[at] if spec is None else with_spec(found[at], spec) for at, spec in pairs]


class _Tape:
    """Lists a pass's steps while it is captured."""

    def __init__(self, graphs: Any) -> None:
        self._graphs = graphs
        self._steps: list[_Step] = []
        self._bucket: _Found = {}
        self._bucket_bytes = 0
        # The addresses of the storages that the backward pass reads, and the arguments that it gives a gradient.
        self.saved: set[int] = set()
        self.differentiated: set[int] = set()

    def save(self, tensor: Tensor) -> Tensor:
        self.saved.add(values_of(tensor).untyped_storage().data_ptr())
        return tensor.detach()

    def note(self, collective: Collective, tensors: tuple[Tensor, ...]) -> Any:
        name, borrowed, held = object(), list(map(self._graphs.borrow, tensors)), list(tensors)

        def start(_: _Found, under_way: dict[object, Any]) -> None:
            under_way[name] = collective(*borrowed)

        def wait() -> None:
            self._add(lambda _, under_way: under_way.pop(name).wait())
            # Only now may other work have their memory.
            held.clear()

        self._add(start)
        return SimpleNamespace(wait=wait)

    def take_gradient(self, position: int, grad: Tensor) -> None:
        self.differentiated.add(position)
        self._bucket[position] = grad
        self._bucket_bytes += grad.nbytes
        if self._bucket_bytes >= _BUCKET_BYTES:
            self._copy_out()

    def finish(self) -> list[_Step]:
        self._copy_out()
        self._add()
        steps, self._steps = self._steps, []
        return steps

    def _copy_out(self) -> None:
        positions, borrowed = list(self._bucket), list(map(self._graphs.borrow, self._bucket.values()))
        if positions:
            self._add(lambda found, _: found.update(zip(positions, _copies(borrowed), strict=True)))
        self._bucket, self._bucket_bytes = {}, 0

    def _add(self, *steps: _Step) -> None:
        if (replay := self._graphs.cut()) is not None:
            self._steps.append(lambda *_: replay())
        self._steps += steps


def _play(steps: Sequence[_Step]) -> _Found:
    found: _Found = {}
    under_way: dict[object, Any] = {}
    try:
        for step in steps:
            step(found, under_way)
    finally:
        # After an interruption, the next replay must not overtake them.
        for work in under_way.values():
            work.wait()
    return found


def _stand_in(values: Tensor, like: Tensor, take_gradient: Callable[[Tensor], None]) -> Tensor:
    """A tensor of the capture's own, so that its backward pass reaches no hook or gradient of the user's."""
    anchor = torch.empty(0, device=values.device, requires_grad=like.requires_grad)
    tensor = _Tap.apply(anchor, [values], like._spec if isinstance(like, DTensor) else None, take_gradient)
    if tensor.grad_fn is not None:
        # Autograd runs the latest node first, and would leave these to the end, with all the gradients waiting.
        tensor.grad_fn._set_sequence_nr(1 << 62)
    return tensor


class _Tap(torch.autograd.Function):
    """Not a leaf, whose gradient autograd may copy. For uneven shards that takes a collective."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, values: list[Tensor], spec: Any, take_gradient: Any) -> Tensor:
        ctx.take_gradient = take_gradient
        ctx.set_materialize_grads(False)
        return values[0].detach() if spec is None else DTensor(values[0].detach(), spec, requires_grad=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:
        if grad is not None:
            ctx.take_gradient(values_of(grad))
        return None, None, None, None


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(each) for each in tensors]
    _copy(copies, tensors)
    return copies


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In a few launches. One list of several dtypes would be copied a tensor at a time."""
    for dtype in {each.dtype for each in targets}:
        chosen = [each.dtype == dtype for each in targets]
        torch._foreach_copy_(list(compress(targets, chosen)), list(compress(sources, chosen)))


@contextmanager
def _as_one_thread_without_cached_casts() -> Iterator[None]:
    """Collectives are noted by thread. Autocast would keep a cast that the capture has not computed."""
    was_cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_cached)
