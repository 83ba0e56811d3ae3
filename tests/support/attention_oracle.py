"""Attention's parts in plain PyTorch."""

import torch
import torch.nn.functional as F


def dense_heads(qkv, heads, key_value_heads, cos_sin=None, norm_weights=None, eps=1e-6, offset=0.0):
    *turned, value = qkv.unflatten(-1, (heads + 2 * key_value_heads, -1)).split((heads, *[key_value_heads] * 2), -2)
    if norm_weights:
        turned = [F.rms_norm(x, w.shape, w + offset, eps) for x, w in zip(turned, norm_weights, strict=True)]
    if cos_sin:
        cos, sin = (each.unsqueeze(-2) for each in cos_sin)
        width = cos.shape[-1]
        signs = torch.ones(width, device=qkv.device).index_fill(0, torch.arange(width // 2, device=qkv.device), -1)
        turned = [
            torch.cat((x[..., :width] * cos + x[..., :width].roll(width // 2, -1) * signs * sin, x[..., width:]), -1)
            for x in turned
        ]
    return *turned, value


def dense_attention(query, key, value, lengths=None, window=None, scale=None):
    batch, length, heads, dim = query.shape
    owners = torch.repeat_interleave(torch.tensor(lengths or [length] * batch, device=query.device))
    places = torch.arange(len(owners), device=query.device)
    distance = places[:, None] - places
    sees = (owners[:, None] == owners) & (distance >= 0) & (distance < (window or len(owners)))
    key, value = (each.flatten(0, 1).repeat_interleave(heads // each.shape[2], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.flatten(0, 1), key) * (scale or dim**-0.5)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value).reshape(query.shape)
