"""The two ways through a block, which is attention or an MLP, and the choice between them.

On the *sharded* way, each rank has only its own features between the projections. Whenever something could tell, such
as a hook or a wrapper, the block takes the *gathered* way: its column-parallel layers return all features, and its
row-parallel layer takes all. What lies between is then replicated, with the values and gradients of one process. A
part that is called from outside its block does the same.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._arrival import await_group
from tpembed.distributed.agreement._protocol import agree
from tpembed.nn._base import ShardedModule
from tpembed.nn._hooks import has_hooks, has_patched_forward
from tpembed.nn._linear import ShardedLinear
from tpembed.nn._mixins import unmixed
from tpembed.nn._region import Part
from tpembed.nn._way import is_sharded_way, run_on_way


class TwoWays(nn.Module):
    """A module whose `forward` takes a fast way unless the module has been changed."""

    # The ranks that must all take the same way.
    _layout = Layout()
    # Whether a TP peer has changed its block and this rank may not have, as with a hook that logs on one rank.
    _changed_on_a_peer = False
    # Whether the module had been changed at the last forward pass.
    _was_changed = False
    # When that last switched, by the numbers that autograd gives its nodes.
    _switches: tuple[int, ...] = ()

    def _change(self) -> str | None:
        """What has been done to this rank's module that could tell the ways apart, if anything."""
        raise NotImplementedError

    def _is_changed(self) -> bool:
        changed = self._changed_on_a_peer or self._change() is not None
        if not (changed or self._was_changed or self._switches) or torch.compiler.is_compiling():
            return changed
        if (node := torch._C._current_autograd_node()) is not None:
            return self._repeated_way(node, changed)
        if changed == self._was_changed:
            return changed
        if self._layout.size > 1:
            # A rank that changed its way alone would pair its collectives with other ones.
            await_group(
                self._layout.group,
                f"adding or removing a hook or a module in a {self._get_name()}",
                "do that on every rank, and log on one",
            )
        self._was_changed, self._switches = changed, (*self._switches[-15:], torch.autograd._get_sequence_nr())
        return changed

    def _repeated_way(self, node: Any, changed: bool) -> bool:
        """Activation checkpointing must repeat the pass that made `node`, though hooks have come or gone since."""
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            # Reentrant checkpointing builds a new graph, so it can take either way.
            return changed or self._was_changed
        return self._was_changed != sum(each > node._sequence_nr() for each in self._switches) % 2

    def __getstate__(self) -> dict[str, Any]:
        # Another process numbers its nodes afresh.
        return {name: value for name, value in super().__getstate__().items() if name != "_switches"}


class Block(Part, TwoWays, ShardedModule):
    """Attention or an MLP, which takes the gathered way once it has been changed."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if has_patched_forward(self):
            # It may call the parts without ever reaching the class's `forward`.
            self._set_way(gathered=True)
        if is_sharded_way():
            # The way is that of a block around this one.
            return run_on_way(False, super().__call__, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def _claim_projections(self) -> None:
        for child in self.children():
            if isinstance(child, ShardedLinear):
                child._is_in_block = True

    def _set_way(self, gathered: bool) -> None:
        """The parts keep the way after the call, since a checkpoint inside the block calls them again."""
        if self._layout.size == 1 or not (gathered or self._gathered or _any_gathered(self._modules)):
            return
        for name, module in self.named_modules():
            if gathered and "_tpembed_summed" in module.__dict__:
                raise ValueError(
                    f"{name} gets its whole gradient inside a {self._get_name()}, so do not mark it with "
                    "sum_gradients_over_tp"
                )
            if isinstance(module, Part) and module._gathered != gathered:
                module._gathered = gathered


def _any_gathered(children: dict[str, Any]) -> bool:
    """Another block may share a child, and have left it on the gathered way."""
    for child in children.values():  # noqa: SIM110
        if child is not None and child.__dict__.get("_gathered"):
            return True
    return False


def mark_fitted(modules: Iterable[nn.Module]) -> None:
    """Record that these modules are right on the sharded way. Any other that turns up in a block is the user's."""
    for module in modules:
        vars(module)["_fitted"] = True


def change_within(children: dict[str, Any], known: tuple[type, ...] = ()) -> str | None:
    """Describe the first hook, patch or module that is not ours, in `children` or below. `known` types need no mark."""
    for name, child in children.items():
        if child is None:
            continue
        state = child.__dict__
        if "_fitted" not in state and unmixed(type(child)) not in known:
            return f"{name} is a {child._get_name()}"
        if "forward" in state:
            return f"{name} has a patched forward"
        if has_hooks(child):
            return f"{name} has a hook"
        if child._modules and (change := change_within(child._modules)):
            return f"{name}.{change}"
    return None


@torch.compiler.disable
def agree_on_ways(model: nn.Module, layout: Layout) -> bool:
    """Make all TP peers take the slow way where any of them has a change. Returns whether their changes differ."""
    peers = Ranks.tp_peers(layout)
    blocks = [each for each in model.modules() if isinstance(each, TwoWays) and isinstance(each, ShardedModule)]
    if not blocks or peers.capturing() or torch._C._len_torch_dispatch_stack():
        return any(block._changed_on_a_peer for block in blocks)

    def disputed(by_rank: dict[int, list[bool]]) -> list[bool]:
        return [any(votes) and not all(votes) for votes in zip(*by_rank.values(), strict=True)]

    verdicts = agree(peers, lambda: [block._change() is not None for block in blocks], disputed)
    for block, verdict in zip(blocks, verdicts, strict=True):
        if block._changed_on_a_peer != verdict:
            block._changed_on_a_peer = verdict
    return any(verdicts)
