"""The head's matmul and its loss, fused."""
