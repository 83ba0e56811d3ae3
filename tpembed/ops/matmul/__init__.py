"""The sharded matmul on which the linear layers, the MLP and the head stand."""
