"""Recording real calls of the operators, as samples for `opcheck`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Calls(TorchDispatchMode):
    """The arguments with which the layers call tpembed's operators, once for each set of shapes and settings."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tpembed":
            kind = repr(tree_map_only(torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype), (args, kwargs)))
            self.seen[operator, kind] = tree_map_only(
                torch.Tensor, lambda tensor: tensor.detach().clone(), (args, kwargs)
            )
        return operator(*args, **(kwargs or {}))
