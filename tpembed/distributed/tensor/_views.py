"""Views across shards, such as `weight[5]`. Each views an all-gathered copy, which is kept in step with its base."""

from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from tpembed.distributed._parameters import own_part
from tpembed.distributed.tensor._parts import whole

_ATTRIBUTE, _OWNERS_VERSION = "_tpembed_view", "_tpembed_owners_version"


@dataclass
class GatheredCopy:
    base: DTensor
    values: torch.Tensor

    def __post_init__(self) -> None:
        self._version = _version(self.base)

    def __deepcopy__(self, memo: object) -> None:
        return None

    @staticmethod
    def behind(view: torch.Tensor) -> "GatheredCopy | None":
        return vars(view).get(_ATTRIBUTE)

    def mark(self, view: torch.Tensor) -> None:
        vars(view)[_ATTRIBUTE] = self

    def before_reading(self) -> None:
        if self._version != _version(self.base):
            self.values.copy_(whole(self.base))
            self._version = _version(self.base)

    def before_writing(self) -> None:
        # A write through the base's `data` does not count as a new version.
        own_part(self.values, self.base).copy_(self.base._local_tensor)

    def after_writing(self, view: DTensor) -> None:
        """Copy only the view's elements to the base, since another copy may have written to the rest."""
        part, written = view._local_tensor, torch.zeros_like(self.values, dtype=torch.bool)
        if part.itemsize == self.values.itemsize:
            offset = part.storage_offset() - self.values.storage_offset()
            written.as_strided(part.shape, part.stride(), offset).fill_(True)
        else:
            written.fill_(True)
        shard = self.base._local_tensor
        shard.copy_(torch.where(own_part(written, self.base), own_part(self.values, self.base), shard))


def data_of(owner: torch.Tensor) -> torch.Tensor:
    """`owner.data`, which counts its own versions. Its views must follow an optimizer's steps on `owner` too."""
    # An alias, since `Module.to` cannot swap a parameter that is weakly referred to. A copy leaves a function as it is.
    data, alias = owner.data, owner.detach()
    vars(data)[_OWNERS_VERSION] = lambda: _version(alias)
    return data


def _version(tensor: torch.Tensor) -> int:
    owners = vars(tensor)[_OWNERS_VERSION]() if _OWNERS_VERSION in vars(tensor) else 0
    return owners + (0 if tensor.is_inference() else tensor._version)
