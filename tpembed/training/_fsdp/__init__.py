"""How `data_parallel` drives FSDP2, and averages the gradients over the replicas."""
