"""Making prepared models data-parallel, and checking that an optimizer trains those."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from tpembed.distributed.tensor._replaced import update_optimizer
from tpembed.integrations.accelerate._mesh import check_sharded_on
from tpembed.training._data_parallel import data_parallel, is_data_parallel


def replicate(model: nn.Module, mesh: DeviceMesh) -> None:
    if any(parameter.requires_grad for parameter in model.parameters()):
        check_sharded_on(model, mesh)
        if not is_data_parallel(model):
            data_parallel(model, mesh)


def fit_optimizer(optimizer: Optimizer, models: list[nn.Module]) -> None:
    """Nothing would average the gradients of a parameter that is in none of the models."""
    update_optimizer(optimizer)
    known = {id(parameter) for model in models for parameter in model.parameters()}
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if id(parameter) not in known:
            raise ValueError(
                f"the optimizer has a parameter of shape {tuple(parameter.shape)} that no prepared model does; "
                "prepare the optimizer with its model or after it"
            )
