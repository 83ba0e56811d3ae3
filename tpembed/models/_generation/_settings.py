"""Checking that TP peers were asked to generate the same thing."""

from collections.abc import Mapping
from typing import Any

import torch

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._checksum import describe_checksum
from tpembed.distributed.agreement._settings import disagreement

_REMEDY = "TP peers compute one result together, so give them the same; split the work by tpembed.data_rank(mesh)"
# These may hold a rank's own clock or device, or only choose what is returned.
_MAY_DIFFER = (
    "max_time",
    "cache_config",
    "continuous_batching_config",
    "output_hidden_states",
    "output_logits",
    "output_scores",
    "return_dict_in_generate",
    "transformers_version",
)


class PeersDisagreeError(ValueError):
    """All of a replica's TP peers raise it together, between forward passes."""

    def __str__(self) -> str:
        return f"{super().__str__()}; {_REMEDY}"


def check_same(subject: str, settings: dict[str, object], layout: Layout) -> None:
    if problem := disagreement(subject, settings, Ranks.tp_peers(layout)):
        raise PeersDisagreeError(str(problem))


def options_of(generation_config: Any) -> dict[str, object]:
    # `max_new_tokens` comes first, so that an error names it and not the `max_length` that follows from it.
    options = {"max_new_tokens": None, **generation_config.to_dict()}.items()
    return {name: described(value) for name, value in options if name not in _MAY_DIFFER and name[0] != "_"}


def described(value: object) -> object:
    if isinstance(value, torch.Tensor):
        # Peers that compute the same floats may round them differently.
        return f"{list(value.shape)}" + (
            "" if value.is_floating_point() else f" with {describe_checksum(value.long())}"
        )
    if isinstance(value, Mapping | list | tuple | set):
        # Sorted, since a list of stop strings, say, may come from a set, whose order differs between processes.
        return sorted(map(str, value.items() if isinstance(value, Mapping) else value))
    return value
