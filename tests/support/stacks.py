"""A model, data and comparisons for runs under Accelerate and Trainer."""

import pytest
import torch

from support.tiny_models import VOCAB, tiny_model

accelerate = pytest.importorskip("accelerate")


def forget_accelerate():
    """Accelerate keeps its settings for the life of a process, and the ranks are reused."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


def new_model(seed=0, **changes):
    torch.manual_seed(seed)
    return tiny_model(**{"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True, **changes})


def samples(count=24):
    """Padded sequences, with 1 to 11 counted tokens each."""
    generator = torch.Generator().manual_seed(count)
    ids = torch.randint(VOCAB, (count, 12), generator=generator)
    mask = torch.arange(12) < torch.randint(2, 13, (count, 1), generator=generator)
    rows = zip(ids, mask.long(), ids.masked_fill(~mask, -100), strict=True)
    return [dict(zip(("input_ids", "attention_mask", "labels"), row, strict=True)) for row in rows]


class NoisySamples(torch.utils.data.Dataset):
    """Each read draws new ids, as augmentation would. They differ between ranks even with one seed."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        ids = (torch.randint(VOCAB, (6,)) + torch.distributed.get_rank()) % VOCAB
        return {"input_ids": ids, "labels": ids}


def assert_same_run(actual, expected, first_step=0):
    """Runs are dicts of `steps`, a row of figures for each, and the final `weights`."""
    steps = torch.tensor(expected["steps"][first_step:])
    assert len(steps) > 1
    torch.testing.assert_close(torch.tensor(actual["steps"]), steps, rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(actual["weights"], expected["weights"], rtol=1e-4, atol=1e-5)
