"""Making ZeRO's step treat parameters as a plain optimizer's does.

ZeRO steps its own fp32 copy of the weights, a whole partition at a time. By itself it would undo an edit of the model's
weights, move those that got no gradient, skip those that were unfrozen later, and mix up the gradients of replicas that
use different ones.
"""

from collections.abc import Sequence

import torch

from tpembed.distributed._mesh import mesh_device
from tpembed.distributed.agreement._checksum import checksum
from tpembed.integrations.deepspeed._partitions import Partitions
from tpembed.training._fsdp._lockstep import Lockstep

_PROBLEM = (
    "under DeepSpeed, all replicas must use the same parameters in each backward pass; "
    "tpembed.data_parallel lets them differ"
)


class Steps:
    """Hooks on the optimizer inside ZeRO, which has only one of its groups during a step.

    Args:
        model_parts: For each group, the model's own weights in this replica's partition.
        frozen: By name, the parameters that ZeRO was given and has left out.
    """

    def __init__(
        self, partitions: Partitions, model_parts: Sequence[torch.Tensor], frozen: dict[str, torch.Tensor]
    ) -> None:
        self._partitions, self._frozen = partitions, frozen
        self._groups = {partitions.weights(group): group for group in range(len(model_parts))}
        self._model_parts = model_parts
        replicas = partitions.replicas
        self._lockstep = Lockstep(replicas, mesh_device(partitions.mesh), _PROBLEM) if replicas.size() > 1 else None
        self._used: set[torch.Tensor] = set()
        # For each unused parameter, its weights and state from before the step. The weights' key is `None`.
        self._kept: dict[torch.Tensor, dict[str | None, torch.Tensor]] = {}
        # Each group's `_fingerprint` after the last step.
        self._settled: dict[torch.Tensor, tuple[int, int]] = {}
        partitions.optimizer.register_step_pre_hook(self._before)
        partitions.optimizer.register_step_post_hook(self._after)

    def reducing(self, parameters: Sequence[torch.Tensor]) -> None:
        """Call it before ZeRO averages these parameters' gradients."""
        if name := next((name for name, parameter in self._frozen.items() if parameter.requires_grad), None):
            raise NotImplementedError(
                f"{name} was frozen at initialize, so ZeRO would never train it; leave it trainable, "
                "and freeze it after initialize for as long as it should stay still"
            )
        if self._lockstep is not None:
            spans = [self._partitions.spans[parameter] for parameter in parameters]
            self._lockstep.check("average a bucket of gradients", spans)
        self._used.update(parameters)

    def take_edits(self) -> None:
        """Copy into the fp32 weights whatever has been written to the model's."""
        for flat in self._groups:
            self._take_edits(flat)

    def stepped(self) -> None:
        """With an offloaded optimizer, call it after each of ZeRO's steps that changed the weights.

        The next step then fetches the model's weights from the GPU only if they have been edited.
        """
        self._settled = {flat: self._fingerprint(flat) for flat in self._groups}

    def _fingerprint(self, flat: torch.Tensor) -> tuple[int, int]:
        # The model's weights need a checksum, since an edit through `data` leaves their version as it is.
        return flat._version, int(checksum(self._model_parts[self._groups[flat]]))

    @torch.no_grad()
    def _take_edits(self, flat: torch.Tensor) -> None:
        ours = self._model_parts[self._groups[flat]].to(flat.device)
        if not torch.equal(ours, rounded := flat.to(ours.dtype)):
            flat.copy_(torch.where(ours == rounded, flat, ours))

    def _before(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        (flat,) = optimizer.param_groups[0]["params"]
        if flat not in self._settled or self._settled[flat] != self._fingerprint(flat):
            self._take_edits(flat)
        members = {each for each, span in self._partitions.spans.items() if span.group == self._groups[flat]}
        self._kept = {
            parameter: {key: part.clone() for key, part in self._parts(parameter, flat).items()}
            for parameter in members - self._used
        }
        self._used -= members

    def _after(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        (flat,) = optimizer.param_groups[0]["params"]
        for parameter, kept in self._kept.items():
            for key, part in self._parts(parameter, flat).items():
                # State that this step has created starts from zero.
                part.copy_(kept[key]) if key in kept else part.zero_()
        self._kept = {}

    def _parts(self, parameter: torch.Tensor, flat: torch.Tensor) -> dict[str | None, torch.Tensor]:
        tensors = {None: flat, **self._partitions.optimizer.state.get(flat, {})}
        return {
            key: self._partitions.own_part(self._partitions.spans[parameter], value)[1]
            for key, value in tensors.items()
            if isinstance(value, torch.Tensor) and value.shape == flat.shape
        }
