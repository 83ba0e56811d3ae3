"""`exp_product` in PyTorch. The CUDA kernel is checked against it, and it stands in where there is no GPU."""

import torch
import torch.nn.functional as F

from support import dense_logits
from tpembed_kernels.exp_product import TILE_COLS


def exp_product(x, weight, out, columns, reference, partials, wanted, scale, softcap):
    if not wanted:
        return
    logits = dense_logits(x.detach().float(), weight.detach().float(), None, scale, softcap)
    slope = scale if softcap is None else scale * (1 - (logits / softcap).square())
    others = logits.masked_fill(torch.arange(len(weight), device=x.device) == columns[:, None], -torch.inf)
    if out is not None:
        out.copy_((others - reference[:, None]).exp() * slope)
    tiles = F.pad(others, (0, -len(weight) % TILE_COLS), value=-torch.inf).unflatten(1, (-1, TILE_COLS)).transpose(0, 1)
    partials[0].copy_((tiles - reference[:, None]).exp().sum(2))
    partials[1].copy_(tiles.amax(2))
