"""The base classes of tpembed's layers, and the checks that their constructors share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook

from tpembed._process_hook import ProcessHook
from tpembed.distributed._gradient_exchange import GradientExchange
from tpembed.distributed._layout import Layout
from tpembed.distributed._optimizer_steps import watch_steps
from tpembed.distributed._parameters import take_own_parts
from tpembed.distributed.agreement._batches import Calls, check_same_batch
from tpembed.distributed.agreement._progress import start_reporting
from tpembed.distributed.tensor._replaced import keep_optimizers_current
from tpembed.distributed.tensor._sharded_tensor import ShardedTensor, adopt, adopt_in_place_of
from tpembed.nn._mixins import Origin, inherit_origin
from tpembed.nn._stock_guard import Refusal

Device = torch.device | str | int | None


class ShardedModule(nn.Module):
    """The class by which tpembed knows its own modules. On a mesh, each sums its gradients over the ranks itself."""

    _layout = Layout()
    # Set within a parallelized model, which keeps all its replicated gradients equal at once.
    _exchange: GradientExchange | None = None
    _calls: Calls | None = None
    # The class of the model's own module that this stands for.
    _origin: Origin | None = None
    # A model's two ends are enough to check, also for users who call its parts directly.
    _checks_within_a_model = False

    @property
    def hf_device_map(self) -> Refusal:
        """Makes the stock `Accelerator` refuse a layer that is on a mesh, in a job of several ranks."""
        if self._layout.mesh is None or not dist.is_initialized() or dist.get_world_size() == 1:
            raise AttributeError("hf_device_map")
        return Refusal()

    def _takes_adapters(self) -> bool:
        """Whether PEFT's own layers, which know nothing of tpembed, are right around this one."""
        return False

    def _hold_process_hooks(self) -> None:
        """Only hooks on the whole process can see PEFT or DDP wrap a layer, or an optimizer step its weights."""
        self._guard = [ProcessHook.hold(register_module_module_registration_hook, _refuse_wrapper)]
        if self._layout.mesh is not None:
            self._guard += [keep_optimizers_current(), watch_steps()]

    def _is_check_due(self) -> bool:
        """Whether to compare this call's inputs between the TP ranks."""
        if self._layout.size == 1 or torch.compiler.is_compiling():
            return False
        if self._exchange is not None and not self._checks_within_a_model:
            return False
        if self._calls is None:
            self._calls = Calls()
        return self._calls.next_is_due()

    def _compare_inputs(self, *inputs: Any) -> bool:
        """Returns whether a comparison was due."""
        if is_due := self._is_check_due():
            if self._layout.sequence_parallel:
                # Hidden states then rightly differ.
                inputs = tuple(each for each in inputs if torch.is_tensor(each) and not each.is_floating_point())
            check_same_batch(inputs, self._layout)
        return is_due

    def _watched(self, out: torch.Tensor) -> torch.Tensor:
        return out if self._exchange is None else self._exchange.watch(out)

    def __getstate__(self) -> dict[str, Any]:
        # A pickle names only public classes, so that private ones are free to move.
        state = super().__getstate__()
        state.pop("_guard", None)
        if self._layout.mesh is None:
            state["_sequence_parallel"] = state.pop("_layout", self._layout).sequence_parallel
            return state
        # The layout refuses to be pickled. It comes first, so that no weight is gathered before that.
        return {"_layout": self._layout, **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        state.setdefault("_layout", Layout(sequence_parallel=state.pop("_sequence_parallel", False)))
        super().__setstate__(state)
        inherit_origin(self)
        if isinstance(self, nn.Linear | nn.Embedding) or self._layout.mesh is not None:
            self._hold_process_hooks()


class Layer(ShardedModule):
    """A module with parameters or tables of its own. It loads whole tensors as well as its shards."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Without this method, FSDP would put its gathered copies straight into `_parameters`, as bare DTensors."""
        parameters = vars(self).get("_parameters", {})
        if isinstance(parameters.get(name), DTensor) and isinstance(value, DTensor) and isinstance(value, nn.Parameter):
            # That happens several times a step, so it skips what the first assignment has set up.
            parameters[name] = adopt_in_place_of(parameters[name], value)
        elif name == "qconfig" and self._origin is not None:
            # It marks every module so, and then looks up their exact classes.
            raise NotImplementedError(
                "torch.ao.quantization would skip the layers that parallelize has replaced; quantize a plain model "
                "that has loaded tpembed.full_state_dict(model), or pass only a part that has no such layer"
            )
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's tensors are not registered, and may have come from elsewhere through its memo."""
        super().__setstate__(state)
        for tensor in (*self._parameters.values(), *self._buffers.values()):
            adopt(tensor)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """A cast keeps a plain parameter's attributes, but swaps a DTensor's for a new one's."""
        sharded = (each for each in self._parameters.values() if isinstance(each, DTensor) and not each.is_meta)
        attributes = [(each, vars(each)) for each in sharded]
        super()._apply(fn, recurse)
        for parameter, own in attributes:
            vars(parameter).update(own | vars(parameter))
        return self

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, self._adopted(param))

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, self._adopted(tensor), persistent)

    def _adopted(self, tensor: Any) -> Any:
        if isinstance(tensor, DTensor):
            self._hold_process_hooks()
            if dist.get_world_size() > 1:
                start_reporting()
        return adopt(tensor)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, own in (*self._parameters.items(), *self._buffers.items()):
            if _is_another_ranks(state_dict.get(prefix + name), own):
                raise ValueError(
                    f"{prefix}{name} is another rank's shard; load the file that this rank wrote, or save "
                    "tpembed.full_state_dict(model), or use tpembed.checkpoint"
                )
        take_own_parts(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _refuse_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
        ignored = parent.parameters_to_ignore
        if any(isinstance(each, ShardedTensor) for key, each in child.named_parameters() if key not in ignored):
            raise NotImplementedError(
                "DistributedDataParallel cannot take a sharded model; make the mesh with tpembed.init_mesh(tp=...), "
                "whose further ranks are replicas, and call tpembed.data_parallel(model, mesh)"
            )
    # A model that `parallelize` has put on several ranks refuses at its next call, and knows more.
    if name == "base_layer" and isinstance(child, ShardedModule) and not (child._takes_adapters() or child._exchange):
        raise ValueError(
            f"PEFT cannot adapt this {child._get_name()}; tpembed's layers take only LoRA, and only within a model "
            "that tpembed.parallelize has converted"
        )


def _is_another_ranks(value: object, own: object) -> bool:
    """A pickled mesh keeps the place of the rank that saved it, which comparing meshes ignores."""
    if not (isinstance(value, DTensor) and isinstance(own, DTensor)):
        return False
    theirs, ours = value.device_mesh, own.device_mesh
    if theirs.shape != ours.shape:
        return False
    places = zip(theirs.get_coordinate() or (), ours.get_coordinate() or (), value.placements, strict=False)
    return any(there != here and not placement.is_replicate() for there, here, placement in places)


def watch_parameters(out: torch.Tensor, layers: Iterable[nn.Module]) -> torch.Tensor:
    """Make the backward pass from `out` raise if a sharded parameter has been changed in place by then.

    Autograd does that for plain tensors, but a change to a DTensor does not count as one to its local tensor.
    """
    if torch.compiler.is_compiling() or out.grad_fn is None:
        return out
    sharded: list[Any] = [p for layer in layers for p in layer._parameters.values() if isinstance(p, DTensor)]
    versions = [each._version for each in sharded]

    def check(_: object) -> None:
        if [each._version for each in sharded] != versions:
            raise RuntimeError(
                "a sharded weight has been modified by an inplace operation, such as an optimizer's step, between "
                "the forward and the backward pass"
            )

    if sharded:
        out.grad_fn.register_prehook(check)
    return out


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def device_for_copy(source: torch.Tensor, layout: Layout, requested: Device) -> torch.device:
    """Where `from_module` puts its copy of `source`."""
    if requested is None and (source.is_meta or layout.mesh is None):
        return source.device
    device = layout.device(requested)
    if source.is_meta and device.type != "meta":
        raise ValueError(f"the module is on the meta device, so it has no weights to copy to {device}")
    return device
