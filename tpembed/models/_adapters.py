"""What `parallelize` needs from a library of adapters. `import tpembed` registers the one for PEFT."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn

from tpembed.checkpoint import _frozen
from tpembed.distributed._layout import Layout
from tpembed.models._plan import ModelPlan
from tpembed.nn._base import ShardedModule
from tpembed.nn._block import TwoWays
from tpembed.nn._hooks import global_hook, has_hooks


class AdaptedHead(TwoWays, ShardedModule):
    """A further base class of an adapter's layer around the head. Call it as the head itself, with any arguments.

    Its `weight` leaves out the adapter, or is another tensor than its shard, so compute nothing from that.
    """

    in_features: int

    def _change(self) -> str | None:
        changed = any("forward" in vars(module) or has_hooks(module) for module in self.modules())
        return "it has a hook or a patched forward" if changed else global_hook()


class Adapters(Protocol):
    """The adapters around the layers of one model."""

    def lifted(self) -> AbstractContextManager[None]:
        """A context in which the model has its bare layers. The adapters then go around whichever are there."""


class AdapterLibrary(Protocol):
    def base_model(self, model: Any) -> nn.Module:
        """The model within the library's wrapper, or else `model` itself."""

    def configs(self, model: nn.Module) -> dict[str, Any]:
        """The configs of the model's adapters, by name. Each has a `to_dict`."""

    def find_adapters(self, model: nn.Module, plan: ModelPlan) -> Adapters:
        """Refuses those that cannot be sharded."""

    def fit(self, model: nn.Module, layout: Layout) -> None:
        """Make the adapters of a sharded model, or of its wrapper, compute on shards. It does not communicate."""

    def accept_late_adapter(self, name: str, model: nn.Module, layout: Layout) -> None:
        """Accept or refuse an adapter that was added after `parallelize`, without tpembed's help."""

    def plain_parts(self, module: nn.Module) -> list[nn.Module]:
        """If `module` is an adapted `nn.Linear` that treats each token alone, the modules that it is made of."""

    def own_parameters(self, model: nn.Module) -> list[nn.Parameter]:
        """The parameters that the library has made or changed, which loading the base model would not bring back."""

    def guard(self) -> object:
        """While the result lives, adapters that the library adds to a sharded model are fitted to it, or refused."""


library: AdapterLibrary


def register(implementation: AdapterLibrary) -> None:
    global library
    library = implementation
    _frozen.FINDERS_OF_OWN.append(implementation.own_parameters)
