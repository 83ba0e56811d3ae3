"""transformers' Llama with random weights."""

import copy
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class LlamaShape:
    vocab: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        """A `LlamaForCausalLM` in training mode, with its head tied to its embedding."""
        from transformers import AutoModelForCausalLM, LlamaConfig

        config = LlamaConfig(
            vocab_size=self.vocab,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            tie_word_embeddings=True,
            # A cache would also tell the layers apart, and have each of them compiled anew.
            use_cache=False,
        )
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()


LLAMA_3_2_1B = LlamaShape(vocab=128256, hidden=2048, intermediate=8192, layers=16, heads=32, kv_heads=8)
TINY_LLAMA = LlamaShape(vocab=256, hidden=32, intermediate=64, layers=2, heads=2, kv_heads=1)


def sharing_weights(model: Any) -> Any:
    """New modules and parameters around the same memory, for a rival to patch or replace."""
    return copy.deepcopy(model, {id(each): torch.nn.Parameter(each.detach()) for each in model.parameters()})
