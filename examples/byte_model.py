"""A new model whose tokens are bytes, so that an example needs no download."""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers

_QUOTED_NUMBER = re.compile(rb'"[a-z_]+"\s*:\s*"-?\d+([.,]\d+)?([eE][-+]?\d+)?"')


class ByteTokenizer:
    def encode(self, text: str, verbose: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


def new_byte_model(config_file: Path) -> Any:
    content = config_file.read_bytes()
    try:
        config = transformers.AutoConfig.for_model(**json.loads(content))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    except Exception as error:
        # transformers checks some settings with an error class of its own, and the others only by using them.
        quoted = _QUOTED_NUMBER.search(content)
        cause = f"{quoted[0].decode()} is a number in quotes" if quoted else f"{type(error).__name__}: {error}"
        raise ValueError(f"{config_file} is not a model's config.json: {cause}") from error
    if config.vocab_size < 256:
        raise ValueError(f"training on bytes needs a vocab_size of at least 256, not {config.vocab_size}")
    return model
