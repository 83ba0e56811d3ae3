"""The order of work under sequence parallelism. One part of the tokens computes while the other one's collectives run.

Between two blocks a part *turns*: it waits for its reduce-scatter, adds and normalizes this rank's own rows, and starts
its all-gather. It does so in the middle of the other part's block, so that each collective has half a block to hide in:

| Compute | A, first half    | B turns | A, second half | B, first half    | A turns | B, second half |
| ------- | ---------------- | ------- | -------------- | ---------------- | ------- | -------------- |
| Link    | Reduce-scatter B |         | All-gather B   | Reduce-scatter A |         | All-gather A   |

That runs on from one layer into the next, unless a layer must be a function of its arguments alone: checkpointing
repeats its call, and FSDP gathers its weights only for that call. Each layer then finishes its collectives.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from tpembed._dtypes import as_dtype, matmul_dtype
from tpembed.distributed._random import Seeding
from tpembed.distributed._transfers import InFlight, SummedCopies, Transfer, receive, send
from tpembed.models._decoder._family import Family
from tpembed.models._decoder._layer import wrappers_of
from tpembed.models._decoder._split._blocks import Call, replicated_parameters, run_attention, run_mixture, run_mlp
from tpembed.models._decoder._split._choice import Splitting, is_gathered_by_fsdp
from tpembed.nn import SwiGLUMLP
from tpembed.ops.norm._in_transit import normalize_in_transit
from tpembed.ops.norm._rms_norm import add_and_normalize, normalize

Tensor = torch.Tensor


class _Entry(NamedTuple):
    """How a block, or the head, gets its input."""

    norm: Any
    # Whether only matmuls read the input, which can then travel in their dtype.
    feeds_matmuls: bool
    # Whether each rank gets only a term of the input's gradient.
    is_sharded: bool = True


class _Exit(NamedTuple):
    """What happens to a block's output before it is added to the residual stream."""

    norm: Any = None
    dropout: nn.Dropout | None = None
    scale: float = 1.0


class _Output(NamedTuple):
    """A block's output on its way, and what is still to be done to the ranks' sum."""

    sent: InFlight
    bias: Tensor | None = None
    exit: _Exit = _Exit()

    def only_adds(self) -> bool:
        return self.bias is None and self.exit.norm is None and self.exit.dropout is None


class _Lane:
    """One part's state: this rank's rows of the residual stream, and at most one collective on its way."""

    def __init__(self, residual: Tensor | None) -> None:
        self.residual = residual
        self.output: _Output | None = None
        self.input: InFlight | None = None


class _Pipeline:
    """The parts on their way through some layers. It is what the blocks know as `Parts`."""

    def __init__(self, run: "SplitDecoder", residuals: Sequence[Tensor | None], summed: SummedCopies) -> None:
        self._family, self._layout, self._group = run.family, run.layout, run.group
        self.lanes, self.summed = [_Lane(each) for each in residuals], summed
        self._entry = _Entry(None, False)
        self._exit = _Exit()
        self._next: _Entry | None = None

    def begin(self, entry: _Entry, exit: _Exit, following: _Entry | None) -> None:
        """Start on a block. A part with no sum to wait for sends its input at once."""
        self._entry, self._exit, self._next = entry, exit, following
        for index, lane in enumerate(self.lanes):
            if index == 0 or lane.output is None:
                self.turn(lane, entry)

    def take(self, part: int) -> InFlight:
        lane = self.lanes[part]
        gathered, lane.input = self.turn(lane, self._entry), None
        return gathered

    def between(self, part: int) -> None:
        # Attention on both parts at once has taken the second one's input already.
        if part == 0 and len(self.lanes) > 1 and self.lanes[1].output is not None:
            self.turn(self.lanes[1], self._entry)
        elif part == 1 and self._next is not None:
            self.turn(self.lanes[0], self._next)

    def scatter(self) -> Transfer:
        return Transfer(self._group, gathers=False)

    def give(self, part: int, output: InFlight, bias: Tensor | None) -> None:
        self.lanes[part].output = _Output(output, bias, self._exit)

    def turn(self, lane: _Lane, entry: _Entry) -> InFlight:
        """Start gathering the part's input for this entry, unless that has begun."""
        if lane.input is not None:
            return lane.input
        gather, norm = Transfer(self._group, gathers=True, is_partial=entry.is_sharded), entry.norm
        if norm is None:
            x = self.settle(lane)
            lane.input = send(as_dtype(x, matmul_dtype(x)) if entry.feeds_matmuls else x, gather)
            return lane.input
        weight, output, residual = self.summed(norm.weight), lane.output, lane.residual
        if output is not None and residual is not None and output.only_adds():
            form = self._family.form_before(norm, output.sent.transfer.unread(), residual, entry.feeds_matmuls)
            lane.output = None
            lane.input, lane.residual = normalize_in_transit(
                output.sent, residual, weight, form, output.exit.scale, gather
            )
        else:
            x, residual, scale = self._terms(lane)
            form = self._family.form_before(norm, x, residual, entry.feeds_matmuls)
            x, lane.residual = add_and_normalize(x, residual, weight, form, scale)
            lane.input = send(x, gather)
        return lane.input

    def settle(self, lane: _Lane) -> Tensor:
        """The residual stream, with the last block's output added."""
        x, residual, scale = self._terms(lane)
        lane.residual = x if residual is None else torch.add(residual, x, alpha=scale)
        return lane.residual

    def _terms(self, lane: _Lane) -> tuple[Tensor, Tensor | None, float]:
        """The residual stream is `x * scale + residual`."""
        if lane.output is None:
            assert lane.residual is not None
            return lane.residual, None, 1.0
        (sent, bias, (norm, dropout, scale)), lane.output = lane.output, None
        x = receive(sent)
        if bias is not None:
            x = x + self.summed(bias).to(x.dtype)
        if norm is not None:
            x = normalize(x, self.summed(norm.weight), self._family.form(norm, x.dtype))
        if dropout is not None:
            with Seeding(self._layout, sharded=True).during(dropout):
                x = dropout(x)
        return x, lane.residual, scale


class SplitDecoder:
    """One call of a decoder, from its embeddings to its last norm.

    Args:
        layers: Each layer as the decoder holds it, with its kind and its window.
    """

    def __init__(
        self, family: Family, splitting: Splitting, call: Call, layers: Sequence[tuple[Any, str, int | None]], norm: Any
    ) -> None:
        self.family, self.layout, self.group = family, splitting.layout, splitting.layout.group
        self._in_order = splitting.replicas.size > 1
        self._call, self._layers, self._last = call, layers, _Entry(norm, False, is_sharded=False)

    # Compiling may have given up on the decoder, and would then try the functions below it one by one.
    @torch.compiler.disable
    def run(self, hidden: Tensor, is_partial: bool, has_partial_gradient: bool) -> Tensor:
        """The last norm's output for all the tokens.

        Args:
            hidden: The embeddings, with a row for each token. If `is_partial`, they are still to be summed.
            has_partial_gradient: Whether each rank will give the output only a term of its gradient.
        """
        self._last = self._last._replace(is_sharded=has_partial_gradient)
        outer, parts = [layer for layer, *_ in self._layers], self._call.cut.split(hidden)
        runs_on = bool(outer) and not any(map(_stands_alone, outer))
        parameters = [each for layer in (outer if runs_on else ()) for _, each in replicated_parameters(layer)]
        summed = SummedCopies([*parameters, self._last.norm.weight], self.group, self._in_order)
        pipeline = _Pipeline(self, [None] * len(parts), summed)
        for index, (lane, rows) in enumerate(zip(pipeline.lanes, parts, strict=True)):
            lane.output = _Output(send(rows, Transfer(self.group, gathers=False, is_partial=is_partial)))
            if runs_on and index == 0:
                pipeline.turn(lane, self._entry(outer[0], 0))

        if runs_on:
            for index, layer in enumerate(outer):
                layer(pipeline.lanes[0].residual, on_own_tokens=partial(self._run_on, pipeline, index))
        else:
            residuals = [pipeline.settle(lane) for lane in pipeline.lanes]
            for index, layer in enumerate(outer):
                residuals = layer(*residuals, on_own_tokens=partial(self._run_alone, index))
            pipeline = _Pipeline(self, residuals, summed)
        gathered = [pipeline.turn(lane, self._last) for lane in pipeline.lanes]
        return self._call.cut.join([receive(each) for each in gathered])

    def _run_on(self, pipeline: _Pipeline, index: int, layer: Any, residual: Tensor) -> Tensor | None:
        """A layer's `forward`, which starts and ends with collectives on their way."""
        is_last = index == len(self._layers) - 1
        self._run_layer(pipeline, index, layer, self._last if is_last else self._entry(self._layers[index + 1][0], 0))
        return pipeline.lanes[0].residual

    def _run_alone(self, index: int, layer: Any, *residuals: Tensor) -> tuple[Tensor, ...]:
        """A layer's `forward`, from this rank's rows of each part to the same."""
        summed = SummedCopies([each for _, each in replicated_parameters(layer)], self.group, self._in_order)
        pipeline = _Pipeline(self, residuals, summed)
        self._run_layer(pipeline, index, layer, None)
        return tuple(pipeline.settle(lane) for lane in pipeline.lanes)

    def _run_layer(self, pipeline: _Pipeline, index: int, layer: Any, following: _Entry | None) -> None:
        plan, modules, (_, kind, window) = self.family.plan, layer._modules, self._layers[index]
        mlp, second, count = modules[plan.mlp], self._entry(layer, 1), len(pipeline.lanes)
        pipeline.begin(self._entry(layer, 0), self._exit(layer, 0), second)
        run_attention(modules[plan.attention], pipeline, self._call, kind, window, pipeline.summed)
        pipeline.begin(second, self._exit(layer, 1), following)
        (run_mlp if isinstance(mlp, SwiGLUMLP) else run_mixture)(mlp, pipeline, count, pipeline.summed)

    def _entry(self, layer: Any, branch: int) -> _Entry:
        plan, modules = self.family.plan, layer._modules
        # A router may compute in fp32.
        return _Entry(modules.get(plan.before[branch]), branch == 0 or isinstance(modules[plan.mlp], SwiGLUMLP))

    def _exit(self, layer: Any, branch: int) -> _Exit:
        plan, modules = self.family.plan, layer._modules
        scale = 1.0 if plan.scale is None else getattr(layer, plan.scale)
        dropout = modules.get(plan.dropout[branch])
        draws = dropout is not None and dropout.training and dropout.p > 0
        return _Exit(modules.get(plan.after[branch]), dropout if draws else None, scale)


def _stands_alone(layer: Any) -> bool:
    is_repeated = len(wrappers_of(layer)) > 1 or (getattr(layer, "gradient_checkpointing", False) and layer.training)
    return is_repeated or is_gathered_by_fsdp(layer)
