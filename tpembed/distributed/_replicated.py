"""Keeping equal the parameters that every TP rank holds a copy of."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from tpembed.distributed._agreement import check_models_agree
from tpembed.distributed._collectives import from_first_rank
from tpembed.distributed._layout import Layout, MeshLike, layers_weights, local, tp_shards
from tpembed.distributed._ranks import Ranks
from tpembed.distributed._sharded_module import ShardedModule


def sum_gradients_over_tp(module: nn.Module, mesh: MeshLike) -> nn.Module:
    """Sum, over the TP ranks, the gradients of the replicated parameters of `module` and its submodules.

    For parameters that see only this rank's part of the work, such as a norm's under sequence parallelism. Sharded
    parameters and tpembed's layers on a mesh are left alone, and marking twice sums once. Call it on every rank.
    Returns `module`.
    """
    layout = Layout.of(mesh)
    check_models_agree("sum_gradients_over_tp", module, Ranks.tp_peers(layout))
    _install(module, layout, summing=True)
    return module


def keep_gradients_equal(module: nn.Module, layout: Layout) -> None:
    """Give all TP ranks the first one's gradients, which nondeterministic kernels would otherwise let drift."""
    _install(module, layout, summing=False)


@torch.no_grad()
def replicate_the_rest(model: nn.Module, layout: Layout) -> None:
    """Move what is not sharded to the mesh's device, and make it the first TP rank's, now and after every step."""
    if layout.mesh is None:
        return
    device, peers = layout.device(None), Ranks.tp_peers(layout)
    check_models_agree("the replicated part of the model", model, peers)
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (nn.Parameter, torch.Tensor) and not tensor.is_meta:
            # A copy to overwrite, since the old memory may be a mapped file's, or another model's too.
            values = tensor.data.to(device, copy=layout.size > 1)
            peers.copy_first(values)
            tensor.data = values
    keep_gradients_equal(model, layout)


@torch.no_grad()
def unequal_copy(model: nn.Module, layout: Layout) -> str | None:
    """The name of a replicated parameter that differs between the TP ranks, if one does. Call it on all of them."""
    names, differences = [], []
    for name, weight in layers_weights(model):
        if tp_shards(weight) == 1 and (own := local(weight)).numel() and not own.is_meta:
            # As bytes, so that a NaN equals itself.
            own = own.to(layout.device(None)).contiguous().view(-1).view(torch.uint8)
            names.append(name)
            differences.append((own != from_first_rank(own, layout)).any())
    if not names:
        return None
    counts = torch.stack(differences).int()
    dist.all_reduce(counts, group=layout.group)
    return next((name for name, count in zip(names, counts.tolist(), strict=True) if count), None)


class _Hooked:
    """A parameter's mark. A copy of a DTensor has its attributes, but not its hooks."""

    def __deepcopy__(self, memo: object) -> bool:
        return False


class _GradientSync:
    """A module's forward pre-hook. It hooks the parameters anew when FSDP, `to_empty` or a copy has replaced them."""

    def __init__(self, layout: Layout, summing: bool) -> None:
        self.layout = layout
        self.summing = summing

    def __call__(self, module: nn.Module, args: object = None) -> None:
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and not getattr(parameter, "_tpembed_sync", False) and _is_replicated(parameter):
                parameter._tpembed_sync = _Hooked()  # type: ignore[attr-defined]
                if hooks := parameter._backward_hooks:
                    # A cast swaps a DTensor's insides, after which its hooks are listed but run only once set again.
                    # The dict stays the same one, since the hooks' handles refer to it.
                    for key in [key for key, hook in hooks.items() if _is_sync_hook(hook)]:
                        del hooks[key]
                    parameter._backward_hooks = hooks
                parameter.register_hook(self.combine)

    def combine(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None:
            return None
        if grad.is_sparse:
            raise NotImplementedError("sparse gradients of replicated parameters cannot be combined over TP ranks")
        if isinstance(grad, DTensor):
            if not _is_replicated(grad):
                return grad
            return DTensor.from_local(self._combine_local(local(grad)), grad.device_mesh, grad.placements)
        return self._combine_local(grad)

    def _combine_local(self, grad: torch.Tensor) -> torch.Tensor:
        if not self.summing:
            return from_first_rank(grad, self.layout)
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.layout.group)
        return total


def _install(root: nn.Module, layout: Layout, summing: bool) -> None:
    if layout.size == 1:
        return
    # A parameter may be used by a parent, without a call to the module that holds it.
    from_root = summing
    for module in root.modules():
        on_a_mesh = isinstance(module, ShardedModule) and module._layout.mesh is not None
        if on_a_mesh or next(module.parameters(recurse=False), None) is None:
            continue
        sync = module.__dict__.get("_tpembed_sync")
        if sync is None:
            sync = module.__dict__["_tpembed_sync"] = _GradientSync(layout, summing)
            if isinstance(module, ShardedModule):
                # The fused MLP refuses hooks on its projections.
                from_root = True
            else:
                module.register_forward_pre_hook(sync)
        sync.summing |= summing
        sync(module)
    if from_root:
        root.register_forward_pre_hook(_hook_descendants)


def _hook_descendants(root: nn.Module, args: object) -> None:
    for module in root.modules():
        if sync := module.__dict__.get("_tpembed_sync"):
            sync(module)


def _is_sync_hook(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), _GradientSync)


def _is_replicated(tensor: torch.Tensor) -> bool:
    return not isinstance(tensor, DTensor) or all(placement.is_replicate() for placement in tensor.placements)
