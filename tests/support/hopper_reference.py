"""The Hopper matmul's launchers in PyTorch, so that the code around them is tested where there is no GPU."""

import torch
import torch.nn.functional as F

from support import ACTIVATIONS, dense_logits
from tpembed_kernels.loss.exp_matmul import TILE_COLS


def exp_matmul(x, weight, out, columns, reference, partials, wanted, scale, softcap):
    if not wanted:
        return
    logits = dense_logits(x.detach().float(), weight.detach().float(), None, scale, softcap)
    slope = scale if softcap is None else scale * (1 - (logits / softcap).square())
    others = logits.masked_fill(torch.arange(len(weight), device=x.device) == columns[:, None], -torch.inf)
    if out is not None:
        out.copy_((others - reference[:, None]).exp() * slope)
    tiles = F.pad(others, (0, -len(weight) % TILE_COLS), value=-torch.inf).unflatten(1, (-1, TILE_COLS)).transpose(0, 1)
    partials[0].copy_((tiles - reference[:, None]).exp().sum(2))
    if partials[1].ndim == 2:
        partials[1].copy_(tiles.amax(2))
        return
    places = tiles.argmax(2) + TILE_COLS * torch.arange(len(tiles), device=x.device)[:, None]
    unmasked = F.pad(logits, (0, -len(weight) % TILE_COLS)).unflatten(1, (-1, TILE_COLS)).transpose(0, 1)
    moments = ((tiles - reference[:, None]).exp() * unmasked).sum(2)
    partials[1].copy_(torch.stack([tiles.amax(2), places, moments, unmasked.sum(2)]))


def project_up(x, gate, up, activation, keep, width):
    gate, up = (F.pad(weight, (0, 0, 0, width - len(weight))) for weight in (gate, up))
    hidden = ACTIVATIONS[activation](x @ gate.T) * (x @ up.T)
    return torch.cat((x @ gate.T, hidden), 1) if keep else hidden


def project_down_backward(grad, down, kept, activation):
    assert activation == "silu"
    (a, hidden), grad = kept.chunk(2, 1), grad @ down
    a = a.where(a != 0, 2.0**-64)
    return torch.cat((grad * hidden * (1 / a + torch.sigmoid(-a)), grad * F.silu(a)), 1)
