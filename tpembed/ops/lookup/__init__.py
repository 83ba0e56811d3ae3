"""Embedding lookups: plain, ragged, quantized and keyed."""
