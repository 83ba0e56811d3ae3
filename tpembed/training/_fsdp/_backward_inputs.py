"""`backward(inputs=...)` and `autograd.grad` for the parameters of a data-parallel model.

The model's graph ends at gathered copies of its parameters, so autograd would find the parameters themselves unused.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge


class GatheringModel(Protocol):
    def gathered_copies(self, inputs: Sequence[object]) -> list[torch.Tensor]:
        """The trainable copies of those inputs that are this model's parameters."""

    def accumulating(self) -> AbstractContextManager[None]:
        """A context in which a backward pass is averaged into `grad` even if it was given inputs."""


#: A dict, so that all ranks go through them in the same order.
models: "weakref.WeakKeyDictionary[GatheringModel, None]" = weakref.WeakKeyDictionary()


def intercept_autograd(parameter: Any) -> None:
    """`ShardedTensor` passes both calls to the function that it finds under this name."""
    parameter._differentiate = _differentiate


def _differentiate(func: Any, inputs: Sequence[Any], args: Any, kwargs: dict[str, Any]) -> Any:
    is_grad = func is torch.autograd.grad
    copies = {model: found for model in list(models) if (found := model.gathered_copies(inputs))}
    gathered = [each for found in copies.values() for each in found]
    with torch._C.DisableTorchFunctionSubclass():
        if not gathered or set(map(id, gathered)).isdisjoint(map(id, _leaves(args[0]))):
            # As for a penalty on the weights alone.
            return func(*args, **kwargs)
        if is_grad or kwargs.get("create_graph"):
            raise NotImplementedError(
                "after data_parallel, neither autograd.grad nor create_graph gives a parameter's gradient through the "
                "model; call loss.backward(inputs=parameters), and read parameter.grad"
            )
        # Edges do not lead back here, so hooks can run with `ShardedTensor`'s rules in force.
        edges = [each if isinstance(each, GradientEdge) else get_gradient_edge(each) for each in (*inputs, *gathered)]
    with ExitStack() as scope:
        for model in copies:
            scope.enter_context(model.accumulating())
        return func(*args, **{**kwargs, "inputs": edges})


def _leaves(outputs: Sequence[Any]) -> Iterator[torch.Tensor]:
    nodes = [each.node if isinstance(each, GradientEdge) else each.grad_fn for each in outputs]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
