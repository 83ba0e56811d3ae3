"""Random numbers that TP peers must share, or must not."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from tpembed.distributed._collectives import broadcast
from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks


def share_random_state(layout: Layout) -> None:
    """Give every TP rank the first one's generator state, on the mesh's device."""
    device = layout.device(None)
    generator = _default_generator(device)
    generator.set_state(broadcast(generator.get_state().to(device), layout).cpu())


class Seeding:
    """Seeds what a module draws in training, and afterwards restores the generators. `enter` and `leave` are its hooks.

    Replicas draw different numbers. TP peers do too if the module's activations are `sharded`, and otherwise the same.
    """

    def __init__(self, layout: Layout, sharded: bool) -> None:
        self._layout, self._sharded = layout, sharded
        self._offset = dist.get_rank() if sharded else dist.get_global_rank(layout.group, 0)
        self._outer_states: list[torch.Tensor] = []
        # The CPU's state before the seed was drawn, and both generators' once they were seeded.
        self._undrawn: list[torch.Tensor] = []

    def enter(self, module: nn.Module, args: object = None) -> None:
        # PEFT adds dropout in training mode to a model that is in eval mode.
        if any(part.training for part in module.modules()):
            before = torch.get_rng_state()
            # From the default generator, which activation checkpointing replays.
            seed = torch.randint(1 << 62, (1,), device="cpu")
            if not self._sharded and self._layout.size > 1:
                seed = broadcast(seed.to(self._layout.device(None)), self._layout)
            self._outer_states = _states(self._layout)
            host, device = _generators(self._layout)
            host.manual_seed(shared := int(seed))
            device.manual_seed(shared + self._offset)
            self._undrawn = [] if self._sharded else [before, *_states(self._layout)]

    def leave(self, *_: object) -> None:
        drew_nothing = self._undrawn and all(map(torch.equal, self._undrawn[1:], _states(self._layout)))
        for generator, state in zip(_generators(self._layout), self._outer_states, strict=False):
            generator.set_state(state)
        if drew_nothing:
            # Later draws, such as a sampler's, are then those of one process.
            torch.set_rng_state(self._undrawn[0])
        self._outer_states, self._undrawn = [], []

    @contextmanager
    def during(self, module: nn.Module) -> Iterator[None]:
        self.enter(module)
        try:
            yield
        finally:
            self.leave()


class SharedDraws:
    """Gives a model's call the first TP rank's random numbers, for draws that tpembed cannot foresee, as in a hook.

    That makes the host wait. So it happens in the calls that compare the ranks, and in all once the model has drawn.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # The values of `is_grad_enabled` with which a call has drawn here, and those that the first rank has told of.
        self._drawn: set[bool] = set()
        self._announced: set[bool] = set()
        self._call: tuple[bool, list[torch.Tensor], list[torch.Tensor]] | None = None

    def enter(self, is_due: bool) -> None:
        mode = torch.is_grad_enabled()
        own = first = _states(self._layout)
        if is_due or mode in self._announced:
            message = torch.cat([own[0].new_tensor([mode in self._drawn]), *own])
            Ranks.tp_peers(self._layout).broadcast_(message)
            has_drawn, *first = message.split([1, *map(len, own)])
            if has_drawn:
                self._announced.add(mode)
            for generator, state in zip(_generators(self._layout), first, strict=True):
                # A state must start its storage.
                generator.set_state(state.clone())
        self._call = mode, own, first

    def leave(self, *_: object) -> None:
        """The model's forward hook. A rank with a seed of its own gets its own numbers back."""
        if torch.compiler.is_compiling() or self._call is None:
            return
        (mode, own, first), self._call = self._call, None
        if not all(map(torch.equal, first, _states(self._layout))):
            self._drawn.add(mode)
        for generator, state, firsts in zip(_generators(self._layout), own, first, strict=True):
            if not torch.equal(state, firsts):
                generator.set_state(state)


def _states(layout: Layout) -> list[torch.Tensor]:
    return [generator.get_state() for generator in _generators(layout)]


def _generators(layout: Layout) -> tuple[torch.Generator, torch.Generator]:
    """The CPU's too, since a model on a GPU may draw there, and TP peers must agree on that as well."""
    return torch.default_generator, _default_generator(layout.device(None))


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
