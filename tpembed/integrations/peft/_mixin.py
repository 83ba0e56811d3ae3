"""The further base classes that tpembed gives PEFT's objects."""

from typing import Any, TypeVar

from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.nn._mixins import PickledPlain, mix_in

_Mixin = TypeVar("_Mixin", bound="PeftMixin")


class PeftMixin(PickledPlain):
    """With no mesh, PEFT's own code is right too. So a pickle or a copy is plain until the model's first call."""

    _layout = Layout()

    @classmethod
    def put_on(cls: type[_Mixin], module: nn.Module, layout: Layout) -> _Mixin:
        mixed = module if isinstance(module, cls) else mix_in(module, cls)
        if layout.mesh is not None:
            vars(mixed)["_layout"] = layout
        return mixed

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if self._layout.mesh is None else object.__reduce_ex__(self, protocol)

    def _mixed_batch_forward(self, *args: Any, **kwargs: Any) -> Any:
        # PEFT walks a set of the names, whose order differs between processes, so ranks would sum different adapters.
        if self._layout.size > 1:
            raise NotImplementedError(
                "adapter_names is not supported on sharded layers; use set_adapter for each batch"
            )
        return super()._mixed_batch_forward(*args, **kwargs)  # type: ignore[misc]
