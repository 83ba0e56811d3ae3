"""transformers' Llama and Qwen3, with random weights."""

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

    def build(self, device: torch.device, dtype: torch.dtype) -> Any:
        """A causal language model in training mode, with its head tied to its embedding."""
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
            tie_word_embeddings=True,
            # A cache would also tell the layers apart, and have each of them compiled anew.
            use_cache=False,
            **routing,
        )
        with device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").train()


LLAMA_3_2_1B = LlamaShape(vocab=128256, hidden=2048, intermediate=8192, layers=16, heads=32, kv_heads=8)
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
