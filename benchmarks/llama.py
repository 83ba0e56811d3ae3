"""transformers' Llama and Qwen, with random weights."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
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
    family: str = "llama"
    head_dim: int | None = None
    # How many experts of the intermediate size a layer has, and how many each token takes.
    experts: tuple[int, int] | None = None
    # Whether the head is tied to the embedding.
    tied: bool = True

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        """A causal language model in training mode."""
        from transformers import AutoConfig, AutoModelForCausalLM

        routing = {}
        if self.experts is not None:
            routing = dict(zip(("num_experts", "num_experts_per_tok"), self.experts, strict=True))
            routing["moe_intermediate_size"] = self.intermediate
        config = AutoConfig.for_model(
            self.family,
            vocab_size=self.vocab,
            hidden_size=self.hidden,
            intermediate_size=self.intermediate,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            head_dim=self.head_dim or self.hidden // self.heads,
            tie_word_embeddings=self.tied,
            # A cache would also tell the layers apart, and have each of them compiled anew.
            use_cache=False,
            **routing,
        )
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()


LLAMA_3_2_1B = LlamaShape(vocab=128256, hidden=2048, intermediate=8192, layers=16, heads=32, kv_heads=8)
LLAMA_3_8B = LlamaShape(vocab=128256, hidden=4096, intermediate=14336, layers=32, heads=32, kv_heads=8, tied=False)
LLAMA_3_70B = replace(LLAMA_3_8B, hidden=8192, intermediate=28672, layers=80, heads=64)
QWEN2_5_7B = LlamaShape(
    vocab=152064, hidden=3584, intermediate=18944, layers=28, heads=28, kv_heads=4, family="qwen2", tied=False
)
TINY_LLAMA = LlamaShape(vocab=256, hidden=32, intermediate=64, layers=2, heads=2, kv_heads=1)
QWEN3_0_6B = LlamaShape(
    vocab=151936, hidden=1024, intermediate=3072, layers=28, heads=16, kv_heads=8, family="qwen3", head_dim=128
)
TINY_QWEN3 = replace(TINY_LLAMA, family="qwen3", head_dim=32)
# Four of its 48 layers, so that several rivals' gradients fit on one GPU.
QWEN3_30B_A3B = replace(
    QWEN3_0_6B, hidden=2048, intermediate=768, layers=4, heads=32, kv_heads=4, family="qwen3_moe", experts=(128, 8)
)
TINY_QWEN3_MOE = replace(TINY_QWEN3, family="qwen3_moe", experts=(2, 2))


def sharing_weights(model: Any) -> Any:
    """New modules and parameters around the same memory, for a rival to patch or replace."""
    return with_parameters(model, lambda each: torch.nn.Parameter(each.detach()))


def with_parameters(model: Any, make: Callable[[torch.nn.Parameter], torch.nn.Parameter]) -> Any:
    """New modules, with what `make` gives in place of each parameter."""
    return copy.deepcopy(model, {id(each): make(each) for each in model.parameters()})
