"""Following the changes that a user makes to a model's parameters after FSDP has taken them.

FSDP keeps its own list of the parameters, and by itself would write them over whatever the modules hold, each time it
gathers or frees them. It also fixes the gathered copies' dtypes at the first call.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, unsafe_setattr_param
from torch.distributed.tensor import DTensor

from tpembed.distributed.tensor._sharded_tensor import adopt
from tpembed.training._fsdp._backward_inputs import intercept_autograd
from tpembed.training._model_parts import is_sparse_table


class HeldParameter(FSDPParam):
    """FSDP's record of one parameter."""

    inventory: "Inventory"
    # The gathered copy's version when the module got it.
    gathered_version: int | None = None

    @classmethod
    def take_over(cls, held: Any) -> None:
        held.__class__ = cls
        intercept_autograd(held.sharded_param)

    def places(self) -> list[tuple[nn.Module, str]]:
        """The modules that hold it, each with its name there. A tied one has several."""
        info = self._module_info
        return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]

    def fits(self, parameter: object) -> bool:
        ours: Any = self.sharded_param
        if not isinstance(parameter, DTensor):
            return False
        return all(getattr(parameter, each) == getattr(ours, each) for each in ("device_mesh", "placements", "shape"))

    def is_form(self, parameter: object) -> bool:
        """Whether that is this parameter, sharded or gathered."""
        return parameter is self.sharded_param or parameter is vars(self).get("_unsharded_param", self)

    def _setattr_on_modules(self, param: nn.Parameter) -> None:
        """Leave in place what the user has assigned since the last check. The next one takes it up, or raises."""
        for module, name in self.places():
            if self.is_form(module._parameters.get(name)):
                unsafe_setattr_param(module, name, param)

    def to_unsharded(self) -> None:
        super().to_unsharded()
        self.gathered_version = self.unsharded_param._version

    def to_sharded(self) -> None:
        self.inventory.before_freeing(self)
        super().to_sharded()

    def reset_sharded_param(self) -> None:
        """Take up what a cast, a load or an assignment has left in the module. `Inventory` reports a misfit."""
        module, name = self.places()[0]
        if not self.fits(parameter := module._parameters.get(name)):
            return
        with outside_inference_mode(), torch.no_grad():
            super().reset_sharded_param()
        intercept_autograd(adopt(parameter))
        if getattr(self, "orig_dtype", self.sharded_param.dtype) != self.sharded_param.dtype:
            # A graph from before the cast must raise, since the copies that it has saved will not be filled again.
            torch.autograd.graph.increment_version(self.all_gather_outputs)
            self.all_gather_outputs = []
            vars(self).pop("_unsharded_param", None)
            self.init_dtype_attrs(self.mp_policy)


class Inventory:
    """What one FSDP module holds, outside the FSDP modules within it.

    Args:
        everything: The records of the whole model.
    """

    def __init__(
        self, model: nn.Module, module: nn.Module, own: Sequence[HeldParameter], everything: Sequence[HeldParameter]
    ) -> None:
        self._model, self._module, self._own, self._everything = model, module, own, everything
        # Frozen parameters that were added later, which need no averaging.
        self._frozen: list[nn.Parameter] = []
        self._seen = self._contents()
        for held in own:
            held.inventory = self

    @torch.no_grad()
    def before_freeing(self, freed: HeldParameter) -> None:
        """Lose nothing with the module's gathered copies. FSDP frees them in order, so once is enough."""
        if freed is self._own[0]:
            self._copy_assigned()
            self._refuse_edits()

    def _refuse_edits(self) -> None:
        edited = [held for held in self._own if held.gathered_version not in (None, held.unsharded_param._version)]
        for held in self._own:
            held.gathered_version = None
        if edited:
            raise RuntimeError(
                f"{self._name(*edited[0].places()[0])} was edited in place while data_parallel had gathered it, which "
                "changes only a copy; edit it between a backward pass and the next call, or after model.reshard()"
            )

    def _copy_assigned(self) -> None:
        """Give assigned parameters memory of their own, since they may be views of the gathered copies."""
        for held in self._own:
            for module, name in held.places():
                present: Any = module._parameters.get(name)
                if present is None or held.is_form(present):
                    continue
                if tied := next((other for other in self._everything if other.is_form(present)), None):
                    module._parameters[name] = tied.sharded_param
                elif isinstance(present, DTensor):
                    present._local_tensor = present._local_tensor.clone()
                else:
                    present.data = present.data.clone()

    def check(self) -> None:
        """Take up the changes since the last call, or raise. Call it while the parameters are not gathered."""
        now = self._contents()
        same = len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))
        if not same or any(each.requires_grad for each in self._frozen):
            self._take_up_changes()
            self._seen = self._contents()
            if any(held.sharded_param.is_cuda for held in self._own):
                # FSDP is about to read the padded copies on a stream that has already waited for this one.
                torch.cuda.synchronize()

    def _modules(self) -> list[nn.Module]:
        modules = [self._module]
        for module in modules:
            for child in module._modules.values():
                if child is not None and not isinstance(child, FSDPModule):
                    modules.append(child)
        return modules

    def _contents(self) -> list[object]:
        # A cast keeps a parameter's object, and gives it another local tensor.
        contents: list[object] = [held.sharded_param._local_tensor for held in self._own]  # type: ignore[attr-defined]
        for module in self._modules():
            contents.append(module)
            contents += module._parameters.values()
        return contents

    def _take_up_changes(self) -> None:
        modules = dict.fromkeys(self._modules())
        for held in self._own:
            places = [place for place in held.places() if place[0] in modules]
            first, first_name = held.places()[0]
            parameter = first._parameters.get(first_name)
            others = [other.sharded_param for other in self._everything if other is not held]
            for module, name in places:
                if not held.fits(present := module._parameters.get(name)):
                    raise self._error(module, name, "replaced or removed")
                if present is not parameter or any(present is other for other in others):
                    raise self._error(module, name, "tied or untied")
            held.reset_sharded_param()
        known, frozen = {place for held in self._everything for place in held.places()}, []
        sharded = {id(held.sharded_param) for held in self._everything}
        for module in filterfalse(is_sparse_table, modules):
            for name, parameter in module._parameters.items():
                if parameter is not None and (module, name) not in known:
                    if parameter.requires_grad or id(parameter) in sharded:
                        raise self._error(module, name, "added")
                    frozen.append(parameter)
        self._frozen = frozen

    def _name(self, module: nn.Module, name: str) -> str:
        return next((f"{path}.{name}" for path, each in self._model.named_modules() if each is module and path), name)

    def _error(self, module: nn.Module, name: str, change: str) -> RuntimeError:
        return RuntimeError(
            f"{self._name(module, name)} was {change} after data_parallel, which gathers and averages only the "
            "parameters that the model had then; make that change before data_parallel. To give a parameter new "
            "values, copy them into it, or edit it within tpembed.whole_weights(module), and call the model after "
            "that block"
        )


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """FSDP keeps the tensors that it allocates in its first call, for training too."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            yield
    else:
        yield
