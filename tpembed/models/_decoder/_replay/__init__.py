"""Replaying a fused decoder's layers from CUDA graphs, while training steps repeat and the host is the limit.

A replay runs the same kernels as an ordinary call, so the choice between the two changes no result.
"""

import logging
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from tpembed._dtypes import MIXED_PRECISION, matmul_dtype
from tpembed.distributed._layout import Layout
from tpembed.distributed.agreement._votes import on_all_ranks
from tpembed.models._decoder._replay import _trial
from tpembed.models._decoder._replay._conditions import Conditions, needs_the_host
from tpembed.ops import _recording
from tpembed.ops._recording import Recording, values_of
from tpembed.ops.attention._causal import USUAL_LENGTHS

Tensor = torch.Tensor

# So many steps of one shape come before a recording. The first compiles kernels, and the last is measured.
FIRST_WAIT = 3
# Making a recording takes about as long as this many replays save. After one that ends sooner, the wait grows.
_REPAID, _GROWTH = 32, 4

_logger = logging.getLogger("tpembed")
# A decoder's attribute. It is `False` where replays are off, and `True` until the decoder has a `Replayer`.
REPLAYER = "_tpembed_replayer"


class Layers(NamedTuple):
    """One call of a decoder's layers."""

    decoder: Any
    # Its first result is the hidden states.
    run: Callable[..., Sequence[Tensor]]
    inputs: Sequence[Tensor]
    # Whatever else `run` depends on.
    settings: tuple[object, ...]
    layout: Layout


def is_possible(decoder: Any, layout: Layout) -> bool:
    """Whether calls that are split over these ranks may be replayed at all. It is the same on all of them.

    A replay gives all its gradients at once, so replicas could not average some while others are computed.
    """
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return bool(vars(decoder).get(REPLAYER) and layout.size == ranks and _recording.can_record(decoder.norm.weight))


def is_likely(decoder: Any, layout: Layout, length: int) -> bool:
    """Whether whole rows of this length will probably be replayed.

    The answer chooses a split, so it depends only on what all ranks, and all runs of one script, have in common.
    """
    # A reference's call within a training step has no gradients, and should give the same bits as one that has.
    if length % USUAL_LENGTHS or not (is_possible(decoder, layout) and (decoder.training or torch.is_grad_enabled())):
        return False
    return not any(map(needs_the_host, decoder.layers[0].modules()))


def still_holds(decoder: Any) -> bool:
    """Whether the layers are as they were at the last call that was measured."""
    replayer = vars(decoder).get(REPLAYER)
    return isinstance(replayer, Replayer) and replayer.holds(decoder)


def _modules_of(decoder: Any) -> list[nn.Module]:
    return [*decoder.layers, decoder.norm]


def replayer_of(decoder: nn.Module) -> "Replayer":
    if vars(decoder)[REPLAYER] is True:
        vars(decoder)[REPLAYER] = Replayer()
    return vars(decoder)[REPLAYER]


def release(decoder: nn.Module) -> None:
    """For any other call, such as an evaluation's or a generation's, which may need the recording's memory."""
    if not isinstance(replayer := vars(decoder).get(REPLAYER), Replayer):
        return
    # Destroying a graph would break a capture of the user's own.
    if torch.compiler.is_compiling() or not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        replayer.start_again()


def is_replayed(decoder: nn.Module) -> bool:
    return isinstance(replayer := vars(decoder).get(REPLAYER), Replayer) and replayer.is_recorded


class Replayer:
    """One decoder's recording, and the count of steps towards one. TP ranks go through the same states together."""

    def __init__(self) -> None:
        self._wait, self._steps, self._replays = FIRST_WAIT, 0, 0
        self._key: object = None
        self._conditions: Conditions | None = None
        self._trial: _trial.Trial | None = None
        self._recording: Recording | None = None
        self._watch: object = None
        self._first_version: object = None
        self.is_recorded = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle starts afresh."""
        return bool, (True,)

    def holds(self, decoder: Any) -> bool:
        return self._conditions is not None and self._conditions.hold(_modules_of(decoder))

    # Compiling may have given up on the decoder, and would then try the functions below it one by one.
    @torch.compiler.disable
    def replay(self, layers: Layers, held: bool | None) -> Sequence[Tensor] | None:
        """The results of `layers.run`, or `None` if the caller has to run the layers, by `run_ordinarily`."""
        described = [(each.shape, each.dtype, each.device, each.requires_grad) for each in layers.inputs]
        hidden, conditions, recording = layers.inputs[0], self._conditions, self._recording
        precision = torch.is_autocast_enabled(hidden.device.type), matmul_dtype(hidden), *MIXED_PRECISION
        last_key, self._key = self._key, (layers.settings, described, precision)
        repeats = self._key == last_key
        holds = repeats and (self.holds(layers.decoder) if held is None else held)
        answers = repeats, holds and self.is_recorded == (recording is not None), not recording or recording.is_free()
        # A backward pass that stops halfway has fewer collectives than a replay, so all ranks replay or none does.
        repeats, holds, is_free = on_all_ranks(answers, layers.layout)
        if not repeats:
            self.start_again()
        if not repeats or conditions is None:
            return None
        if not holds:
            self.start_again(in_vain=not self.is_recorded)
            return None
        if not is_free or self._steps < self._wait:
            return None
        copied, kept = conditions.parameters()
        if recording is None:
            if (recording := self._record(layers, conditions, copied, kept)) is None:
                self.start_again(in_vain=True)
                return None
            # Unless another thread's call has started the count again.
            if self._conditions is conditions:
                self._keep(recording, kept)
        self._replays += 1
        return recording((*layers.inputs, *copied), kept)

    def run_ordinarily(self, run: Callable[[], Tensor], layers: Layers) -> Tensor:
        """Only a call that has a backward pass counts as a step."""
        if self._conditions is None and self._steps >= self._wait - 1:
            trial = _trial.Trial(device := layers.inputs[0].device)
            with trial.measuring():
                hidden = run()
            self._trial, self._conditions = trial, Conditions(_modules_of(layers.decoder), device)
            self._first_version = self._first_version or self._conditions.version()
        else:
            hidden = run()
        if hidden.grad_fn is not None:
            hidden.grad_fn.register_prehook(partial(_count_step, weakref.ref(self)))
        return hidden

    def start_again(self, in_vain: bool = False) -> None:
        if in_vain or self.is_recorded:
            self._wait = FIRST_WAIT if self._replays >= _REPAID else self._wait * _GROWTH
        self._steps = self._replays = 0
        self._conditions = self._trial = self._recording = self._watch = None
        self.is_recorded = False

    def _record(
        self, layers: Layers, conditions: Conditions, copied: list[Tensor], kept: list[Tensor]
    ) -> Recording | None:
        """A recording on all the TP ranks, or on none."""

        def run(*tensors: Tensor) -> Sequence[Tensor]:
            count = len(layers.inputs)
            with conditions.standing_in(dict(zip(map(id, (*copied, *kept)), tensors[count:], strict=True))):
                return layers.run(*tensors[:count])

        trial, recording, has_stepped = self._trial, None, conditions.version() != self._first_version
        is_wanted = trial and conditions.can_be_recorded() and trial.favours_recording(layers.decoder, has_stepped)
        if not all(on_all_ranks([bool(is_wanted)], layers.layout)):
            return None
        try:
            recording = Recording(run, (*layers.inputs, *copied), kept)
        except RuntimeError as error:
            # Nothing has run yet, so the ordinary way is still open.
            _logger.warning("tpembed: the layers run without CUDA graphs, because capturing them failed: %s", error)
        return recording if all(on_all_ranks([recording is not None], layers.layout)) else None

    def _keep(self, recording: Recording, kept: list[Tensor]) -> None:
        self._recording, self.is_recorded = recording, True
        if kept:
            # A model that leaves the GPU must not leave its recording there.
            self._watch = weakref.ref(values_of(kept[-1]).untyped_storage(), partial(_drop, weakref.ref(self)))


def _count_step(reference: Any, _: object) -> None:
    if (replayer := reference()) is not None:
        replayer._steps += 1


def _drop(reference: Any, _: object) -> None:
    if (replayer := reference()) is not None:
        replayer._recording = None
