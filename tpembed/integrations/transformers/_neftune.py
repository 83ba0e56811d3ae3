"""NEFTune's noise on the embeddings, which TP peers must share and replicas must not."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._layout import Layout
from tpembed.distributed._mesh import data_rank
from tpembed.distributed._random import share_random_state


@contextmanager
def neftune(model: Any, alpha: float, mesh: DeviceMesh) -> Iterator[None]:
    layout, (replica, replicas) = Layout.of(mesh), data_rank(mesh)

    @torch.compiler.disable
    def add_noise(embedding: nn.Module, args: object, output: torch.Tensor) -> torch.Tensor:
        if not embedding.training:
            return output
        if layout.size > 1:
            share_random_state(layout)
        bound = alpha / math.sqrt(output.shape[1] * output.shape[2])
        noise, others = torch.empty_like(output), torch.empty_like(output) if replicas > 1 else None
        # Replicas have one seed. Each draws for all in turn, as one process would for their batches together.
        for each in range(replicas):
            (noise if each == replica or others is None else others).uniform_(-bound, bound)
        return output + noise

    with model.get_input_embeddings().register_forward_hook(add_noise):
        yield
