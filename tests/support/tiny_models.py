"""Small Hugging Face models and batches for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
VOCAB = 101
# Values that make each family's own arithmetic matter.
_SETTINGS = {
    "gemma2": {"final_logit_softcapping": 1.5, "sliding_window": 4},
    "gemma3_text": {"final_logit_softcapping": 2.0, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 0.3, "mlp_bias": True},
    "gpt2": {"n_positions": 32, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": {"max_position_embeddings": 32, "ffn_dim": 50, "word_embed_proj_dim": 16, "dropout": 0.0},
}


def tiny_config(family="llama", **changes):
    sizes = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": True}
    return transformers.AutoConfig.for_model(
        family, **{**sizes, **heads, **tokens, **_SETTINGS.get(family, {}), **changes}
    )


def tiny_model(family="llama", **changes):
    return randomised(transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes)))


def randomised(model):
    """Zero biases, zero LoRA factors and all-ones norms would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def batch(device, rows=4):
    ids = torch.randint(VOCAB, (rows, 12), device=device)
    ids[0, 5] = 3
    return {"input_ids": ids, "labels": ids.masked_fill(torch.rand(ids.shape, device=device) < 0.3, -100)}
