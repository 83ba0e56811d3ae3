"""The kernels around attention, which itself is PyTorch's."""
