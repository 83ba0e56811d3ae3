"""What `parallelize` needs from a library of adapters. `import tpembed` registers the one for PEFT."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn

from tpembed.distributed._layout import Layout
from tpembed.models._plan import ModelPlan


class Adapters(Protocol):
    """The adapters around the projections of one model."""

    # The plan, without the parts that an adapter keeps from being sharded.
    plan: ModelPlan

    def lifted(self) -> AbstractContextManager[None]:
        """A context in which the model has its bare projections. The adapters then go around whichever are there."""

    def fit_to_shards(self, layout: Layout) -> None: ...


class AdapterLibrary(Protocol):
    def base_model(self, model: Any) -> nn.Module:
        """The model within the library's wrapper, or else `model` itself."""

    def configs(self, model: nn.Module) -> dict[str, Any]:
        """The configs of the model's adapters, by name. Each has a `to_dict`."""

    def find_adapters(self, model: nn.Module, plan: ModelPlan, fp8: bool) -> Adapters:
        """Refuses those that cannot be sharded."""

    def accept_late_adapter(self, name: str, model: nn.Module, plan: ModelPlan, layout: Layout) -> None:
        """Fit or refuse an adapter that was added after `parallelize`, without tpembed's help."""

    def plain_parts(self, module: nn.Module) -> list[nn.Module]:
        """If `module` is an adapted `nn.Linear` that treats each token alone, the modules that it is made of."""

    def guard(self) -> object:
        """While the result lives, the library refuses to wrap a sharded model in ways that the model cannot see."""


library: AdapterLibrary


def register(implementation: AdapterLibrary) -> None:
    global library
    library = implementation
