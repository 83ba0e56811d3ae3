"""The three special lookups, written the slow and obvious way."""

import struct

import torch
import torch.nn.functional as F

LAYOUTS = ["paddle8", "torch8", "torch4"]


def dense_ragged(ids, lengths, seen, weight, position_weight=None, offset=0):
    places = [before + index + offset for length, before in zip(lengths, seen, strict=True) for index in range(length)]
    real = ids[: len(places)].long()
    valid = (real >= 0) & (real < len(weight))
    rows = weight[real * valid]
    if position_weight is not None:
        rows = rows + position_weight[[min(max(place, 0), len(position_weight) - 1) for place in places]]
    return F.pad(rows * valid[:, None], (0, 0, 0, len(ids) - len(places)))


def dense_unpacked(table, layout):
    """A packed table in fp64, read a byte at a time."""
    rows = []
    for row in map(bytes, table.tolist()):
        if layout == "paddle8":
            low, high = struct.unpack("<ff", row[:8])
            rows.append([low + code * (high - low) / 256 for code in row[8:]])
        elif layout == "torch8":
            step, bias = struct.unpack("<ff", row[-8:])
            rows.append([bias + code * step for code in row[:-8]])
        else:
            step, bias = struct.unpack("<ee", row[-4:])
            rows.append([bias + code * step for byte in row[:-4] for code in (byte % 16, byte // 16)])
    return torch.tensor(rows, dtype=torch.float64, device=table.device)


def random_packed(rows, width, layout, device="cpu"):
    """Any codes under any two floats, so that about half of Paddle's rows have a min above their max."""
    codes = torch.randint(256, (rows, width // 2 if layout == "torch4" else width), dtype=torch.uint8)
    pair = torch.randn(rows, 2, dtype=torch.float16 if layout == "torch4" else torch.float32).view(torch.uint8)
    return torch.cat([pair, codes] if layout == "paddle8" else [codes, pair], dim=1).to(device)


def dense_keyed(queries, keys, values, padding=None):
    row_of = {key: row for row, key in enumerate(keys) if key != padding}
    rows = torch.tensor([row_of.get(key, len(values)) for key in queries.flatten().tolist()], dtype=torch.long)
    return F.pad(values, (0, 0, 0, 1))[rows.view(queries.shape).to(values.device)]
