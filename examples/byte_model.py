"""A new model whose tokens are bytes, so that an example needs no download."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers


class ByteTokenizer:
    def encode(self, text: str, verbose: bool = False) -> list[int]:
        return list(text.encode())

    def decode(self, ids: list[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")


def new_byte_model(config_file: Path) -> Any:
    try:
        config = transformers.AutoConfig.for_model(**json.loads(config_file.read_text(encoding="utf-8-sig")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{config_file} is not a model's config.json: {error}") from error
    if config.vocab_size < 256:
        raise ValueError(f"training on bytes needs a vocab_size of at least 256, not {config.vocab_size}")
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
