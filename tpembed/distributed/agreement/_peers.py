"""Checking that TP peers build a layer with the same settings."""

import torch

from tpembed.distributed._layout import Layout
from tpembed.distributed._ranks import Ranks
from tpembed.distributed.agreement._settings import ranks_agree


def check_peers_agree(subject: str, layout: Layout, /, **settings: object) -> None:
    """Raise on every TP peer if any of them has other `settings`, which would hang or mix their results.

    A `dtype` of `None` counts as this rank's default dtype.
    """
    if layout.size == 1:
        return
    if "dtype" in settings:
        settings["dtype"] = settings["dtype"] or torch.get_default_dtype()
    with ranks_agree(subject, Ranks.tp_peers(layout)) as compared:
        compared.update(sequence_parallel=layout.sequence_parallel, **settings)
