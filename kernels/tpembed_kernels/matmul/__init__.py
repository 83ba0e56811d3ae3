"""The Hopper matmul with the MLP's epilogues, and the casts for fp8 matmuls."""
