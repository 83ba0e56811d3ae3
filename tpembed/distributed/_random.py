"""Random numbers that TP peers must share, or must not."""

import torch
import torch.distributed as dist
from torch import nn

from tpembed.distributed._collectives import from_first_rank
from tpembed.distributed._layout import Layout


def share_random_state(layout: Layout) -> None:
    """Give every TP rank the first one's generator state, on the mesh's device."""
    device = layout.device(None)
    generator = _default_generator(device)
    generator.set_state(from_first_rank(generator.get_state().to(device), layout).cpu())


def seed_dropout(module: nn.Module, layout: Layout, sharded: bool) -> None:
    """Make the module's dropout masks differ between replicas, and between TP ranks exactly if it is `sharded`."""
    seeding = _DropoutSeeding(layout, sharded)
    module.register_forward_pre_hook(seeding.enter)
    module.register_forward_hook(seeding.leave, always_call=True)


class _DropoutSeeding:
    def __init__(self, layout: Layout, sharded: bool) -> None:
        self.layout = layout
        self.offset = dist.get_rank() if sharded else dist.get_global_rank(layout.group, 0)
        self.outer_state: torch.Tensor | None = None

    def enter(self, module: nn.Module, args: object) -> None:
        if module.training:
            device = self.layout.device(None)
            # From the default generator, which activation checkpointing replays.
            seed = from_first_rank(torch.randint(1 << 62, (1,), device="cpu").to(device), self.layout)
            self.outer_state = _default_generator(device).get_state()
            _default_generator(device).manual_seed(int(seed) + self.offset)

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        if self.outer_state is not None:
            _default_generator(self.layout.device(None)).set_state(self.outer_state)
            self.outer_state = None


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
