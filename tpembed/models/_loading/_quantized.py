"""Reading quantized Hugging Face weights as floating-point ones, a block at a time."""

from typing import Any

import torch

from tpembed.checkpoint._storage._files import row_blocks
from tpembed.checkpoint._storage._stored import Stored
from tpembed.checkpoint._storage._views import View, transposed

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# The values of MXFP4's 4-bit codes, of which the highest bit is the sign.
_FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def take_quantization(config: Any, source: str) -> dict[str, Any] | None:
    """Remove the config's quantization settings and return them. Refuses a method that cannot be read."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    if (settings := next(filter(None, found), None)) is None:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    # Old files of bitsandbytes name no method.
    method = settings.get("quant_method", "bitsandbytes")
    if (method := getattr(method, "value", method)) not in ("fp8", "mxfp4"):
        raise NotImplementedError(
            f"{source} is quantized with {method}, and from_pretrained reads only plain, fp8 and mxfp4 weights"
        )
    return {**settings, "quant_method": method}


def dequantized(tensors: dict[str, Stored], settings: dict[str, Any]) -> dict[str, Stored]:
    """Replace each quantized tensor and its scales by one that reads as their product."""
    result = dict(tensors)

    def scales(key: str, name: str) -> Stored:
        if name not in result:
            raise ValueError(f"{key} is quantized, but there is no {name}")
        return result.pop(name)

    for key, tensor in tensors.items():
        if settings["quant_method"] == "mxfp4":
            if key.endswith("_blocks"):
                name = key.removesuffix("_blocks")
                result[name] = _mxfp4(result.pop(key), scales(key, f"{name}_scales"))
        elif tensor.dtype in _FP8 and not key.endswith("_scale_inv"):
            result[key] = _fp8(tensor, scales(key, f"{key}_scale_inv"), settings.get("weight_block_size"))
        elif key.endswith("activation_scale"):
            del result[key]
        elif f"{key}_scale_inv" in tensors:
            raise NotImplementedError(f"{key} is quantized to {tensor.dtype}, which from_pretrained does not read")
    return result


def _fp8(codes: Stored, scales: Stored, block: list[int] | None) -> Stored:
    """One scale for each block of a matrix, or for each matrix. A stack of matrices has a stack of scales."""
    steps = [*[1] * (len(codes.shape) - 2), *(block or codes.shape[-2:])]
    grid = tuple(-(-size // max(step, 1)) for size, step in zip(codes.shape, steps, strict=False))
    fits = scales.shape == grid if block else torch.Size(scales.shape).numel() == torch.Size(grid).numel()
    if not (fits and len(codes.shape) == len(steps) >= 2 and scales.dtype.is_floating_point):
        raise NotImplementedError(
            f"from_pretrained cannot read {codes.name}, whose fp8 values {codes.shape} in blocks of {block} have "
            f"{scales.dtype} scales {scales.shape}"
        )

    def read(target: torch.Tensor, offset: list[int]) -> None:
        all_scales = scales.whole().float().view(grid)
        for first, count in row_blocks(target.shape, torch.float32):
            part, start, own = target[first : first + count], [offset[0] + first, *offset[1:]], all_scales
            for dim, (at, size, step) in enumerate(zip(start, part.shape, steps, strict=True)):
                own = own.index_select(dim, torch.arange(at, at + size, device="cpu") // step)
            part.copy_(codes.part(start, part.shape, torch.float32).mul_(own))

    return View.of(codes, codes.shape, read, torch.float32)


def _mxfp4(blocks: Stored, scales: Stored) -> Stored:
    """Each 32 inputs of an expert's output are 16 bytes, low half first, and share a power of two."""
    if (
        (blocks.dtype, scales.dtype) != (torch.uint8,) * 2
        or blocks.shape != (*scales.shape[:3], 16)
        or scales.shape[3:]
    ):
        raise NotImplementedError(f"from_pretrained cannot read {blocks.name}, which is not in gpt-oss's form of mxfp4")
    experts, outputs, groups = scales.shape

    def read(target: torch.Tensor, offset: list[int]) -> None:
        values = torch.tensor([*_FP4, *(-each for each in _FP4)], dtype=torch.float32, device="cpu")
        for expert, matrix in enumerate(target, offset[0]):
            for first, count in row_blocks((len(matrix), 32 * groups), torch.float32):
                start = [expert, offset[1] + first, 0]
                packed = blocks.part([*start, 0], (1, count, groups, 16), torch.int32)
                powers = scales.part(start, (1, count, groups), torch.int32) - 127
                codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
                rows = torch.ldexp(values[codes], powers[..., None]).view(count, -1)
                matrix[first : first + count].copy_(rows.narrow(1, offset[2], matrix.shape[1]))

    # The model has inputs before outputs.
    return transposed(View.of(blocks, (experts, outputs, 32 * groups), read, torch.float32), 1, 2)
