"""One small example of each special lookup, with random contents, behind one interface."""

import torch

from support import assert_rounds_to, whole
from support.lookup_oracles import dense_keyed, dense_ragged, dense_unpacked, random_packed
from tpembed import KeyedEmbedding, QuantizedEmbedding, RaggedBatch, RaggedEmbedding

ROWS, WIDTH = 7, 4


def exact_in_half(*shape, device):
    return torch.randint(-64, 64, shape, device=device) / 8


class Case:
    """`state` is the unsharded `state_dict`, `blank` builds the module, and `dense` is the oracle for a state."""

    def __init__(self, device, mesh=None):
        self.device, self.mesh = device, mesh
        self.ids = torch.tensor([6, 0, 3, 3, 1, 5], device=device)
        self.state = self.random_state()

    def module(self):
        module = self.blank(self.device)
        module.load_state_dict(self.state)
        return module

    def inputs(self):
        return (self.ids,)

    def check(self, module, dtype=torch.float32, call=None):
        """The output equals the oracle's, and so do the gradients unless they are switched off."""
        exact = {name: t.double().requires_grad_() if t.is_floating_point() else t for name, t in self.state.items()}
        out, expected = (call or module)(*self.inputs()), self.dense(exact)
        assert out.dtype == dtype
        assert_rounds_to(out, expected)
        if expected.requires_grad:
            upstream = exact_in_half(*out.shape, device=self.device)
            module.zero_grad()
            out.backward(upstream.to(dtype))
            expected.backward(upstream.double())
            for name, parameter in module.named_parameters():
                assert torch.equal(whole(parameter.grad.to_dense()).double(), exact[name].grad), name


class RaggedCase(Case):
    lengths, seen = (3, 2), (0, 1)

    def random_state(self):
        sizes = {"weight": ROWS, "position_weight": 5}
        return {name: exact_in_half(rows, WIDTH, device=self.device) for name, rows in sizes.items()}

    def blank(self, device):
        return RaggedEmbedding(ROWS, WIDTH, max_positions=5, position_offset=1, mesh=self.mesh, device=device)

    def inputs(self):
        return self.ids, RaggedBatch.from_lengths(self.lengths, self.seen, pad_to=6, device=self.device)

    def dense(self, state):
        return dense_ragged(self.ids, self.lengths, self.seen, state["weight"], state["position_weight"], 1)


class QuantizedCase(Case):
    def random_state(self):
        return {"torch8_table": random_packed(ROWS, WIDTH, "torch8", self.device)}

    def blank(self, device):
        return QuantizedEmbedding(ROWS, WIDTH, padding_idx=5, mesh=self.mesh, device=device)

    def dense(self, state):
        return dense_unpacked(state["torch8_table"], "torch8")[self.ids] * (self.ids != 5)[:, None]


class KeyedCase(Case):
    sparse = batch_per_rank = False

    def random_state(self):
        keys = torch.randint(2**63 - 1, (ROWS,), device=self.device)
        return {"weight": exact_in_half(ROWS, WIDTH, device=self.device), "row_keys": keys}

    def blank(self, device):
        options = {"sparse": self.sparse, "batch_per_rank": self.batch_per_rank}
        return KeyedEmbedding(ROWS, WIDTH, missing="zeros", mesh=self.mesh, device=device, **options)

    def inputs(self):
        return (self.state["row_keys"][self.ids].where(self.ids != 5, 5),)

    def dense(self, state):
        return dense_keyed(*self.inputs(), state["row_keys"].tolist(), state["weight"])


class SparseCase(KeyedCase):
    sparse = True


class SpreadCase(SparseCase):
    batch_per_rank = True


TRAINABLE = [RaggedCase, KeyedCase]
CASES = [*TRAINABLE, QuantizedCase]
