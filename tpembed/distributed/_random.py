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
    """Make what the module draws differ between replicas, and between TP ranks exactly if it is `sharded`."""
    if layout.mesh is None or dist.get_world_size() == 1 or "_tpembed_seeding" in vars(module):
        return
    seeding = vars(module)["_tpembed_seeding"] = _DropoutSeeding(layout, sharded)
    module.register_forward_pre_hook(seeding.enter)
    module.register_forward_hook(seeding.leave, always_call=True)


class _DropoutSeeding:
    def __init__(self, layout: Layout, sharded: bool) -> None:
        self.layout, self.sharded = layout, sharded
        self.offset = dist.get_rank() if sharded else dist.get_global_rank(layout.group, 0)
        self.outer_states: list[torch.Tensor] = []

    def enter(self, module: nn.Module, args: object) -> None:
        # PEFT adds dropout in training mode to a model that is in eval mode.
        if any(part.training for part in module.modules()):
            # From the default generator, which activation checkpointing replays.
            seed = torch.randint(1 << 62, (1,), device="cpu")
            if not self.sharded and self.layout.size > 1:
                seed = from_first_rank(seed.to(self.layout.device(None)), self.layout)
            self.outer_states = [generator.get_state() for generator in self._generators()]
            host, device = self._generators()
            host.manual_seed(shared := int(seed))
            device.manual_seed(shared + self.offset)

    def leave(self, module: nn.Module, args: object, output: object) -> None:
        for generator, state in zip(self._generators(), self.outer_states, strict=False):
            generator.set_state(state)
        self.outer_states = []

    def _generators(self) -> tuple[torch.Generator, torch.Generator]:
        """The CPU's too, since a model on a GPU may draw there, and TP peers must agree on that as well."""
        return torch.default_generator, _default_generator(self.layout.device(None))


def _default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
