"""A pickle holds private names and attributes, which must therefore outlive any refactoring."""

import torch

from support import ROOT

# Written by release 0.1, with dense PyTorch's outputs. Never write it again: add a file for a later release.
RELEASE_0_1 = ROOT / "tests/fixtures/pickles_0.1.pt"


def test_what_release_0_1_pickled_still_runs():
    # Loading also looks up the classes and functions that a parallelized model's pickle names, which the file lists.
    layers = torch.load(RELEASE_0_1, weights_only=False)["layers"]
    assert len({type(layer) for layer, *_ in layers}) == 6
    for layer, args, kwargs, expected in layers:
        torch.testing.assert_close(layer(*args, **kwargs), expected)
