"""Inputs for the loss, and its comparison with dense PyTorch."""

import torch

from support import dense_loss, relative_error, results_of
from tpembed.functional import linear_cross_entropy


def problem(tokens, hidden, vocab, device, dtype=torch.float32, ignore_index=-100):
    x = torch.randn(tokens, hidden, device=device).to(dtype)
    weight = (2 * torch.randn(vocab, hidden, device=device) / hidden**0.5).to(dtype)
    labels = torch.randint(vocab, (tokens,), device=device)
    labels[1::4] = ignore_index
    return x, weight, labels


def assert_as_accurate_as_dense(labels, *tensors, upstream=None, **options):
    """The error against fp64 is within twice that of dense PyTorch in the same dtype, or within rounding."""

    def results(loss, tensors):
        def call(x, weight, bias=None):
            return loss(x, weight, labels, bias=bias, **options)

        return results_of(call, *tensors, upstream=upstream)

    exact = results(dense_loss, [tensor.double() for tensor in tensors])
    for ours, dense, truth in zip(
        results(linear_cross_entropy, tensors), results(dense_loss, tensors), exact, strict=True
    ):
        assert (ours.shape, ours.dtype) == (dense.shape, dense.dtype)
        # One number's error is a matter of luck, so the loss is allowed a rounding of the inputs' dtype.
        luck = torch.finfo(tensors[0].dtype).eps / 4 if ours.ndim == 0 else 0
        floor = max(luck, 1e-13 if ours.dtype == torch.float64 else 2e-5)
        assert relative_error(ours, truth) <= max(2 * relative_error(dense, truth), floor)
