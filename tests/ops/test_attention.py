import pytest
import torch

from support import assert_rounds_to, results_of
from support.attention_oracle import dense_attention, dense_heads
from tpembed import PackedSequences
from tpembed.functional import causal_attention, rotary_qkv

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_same(function, oracle, inputs, roundings):
    upstream = torch.randn_like(function(*inputs))
    exact = results_of(oracle, *(each.double() for each in inputs), upstream=upstream)
    for actual, expected in zip(results_of(function, *inputs, upstream=upstream), exact, strict=True):
        assert_rounds_to(actual, expected, roundings)


@pytest.mark.parametrize(
    ("heads", "dim", "angles", "norm"),
    [
        ((4, 2), 16, (1, 5, 16), None),
        ((3, 1), 24, (2, 5, 12), {"offset": 1.0, "eps": 0.25}),
        ((16, 8), 64, (5, 64), {"eps": 0.0}),
        ((2, 2), 7, None, {}),
        ((1, 1), 6, None, None),
    ],
    ids=str,
)
def test_heads_match_dense(device, backend, dtype, heads, dim, angles, norm, monkeypatch):
    if backend == "triton":
        # So that a program of the backward pass takes several tiles.
        monkeypatch.setattr("tpembed_kernels.attention.rotary._MOST_PROGRAMS", 6)
    qkv = torch.randn(2, 5, (heads[0] + 2 * heads[1]) * dim, device=device).to(dtype)
    cos_sin = angles and tuple(torch.randn(2, *angles, device=device).to(dtype))
    weights = () if norm is None else torch.randn(2, dim, device=device).to(dtype)

    def joined(function):
        return lambda qkv, *weights: torch.cat(function(qkv, *heads, cos_sin, norm_weights=weights, **norm or {}), 2)

    assert_same(joined(rotary_qkv), joined(dense_heads), (qkv, *weights), roundings=1)


def test_angles_can_be_learned(device):
    inputs = torch.randn(2, 3, 24, device=device), *torch.randn(2, 3, 8, device=device)

    def joined(function):
        return lambda qkv, *cos_sin: torch.cat(function(qkv, 1, 1, cos_sin), 2)

    assert_same(joined(rotary_qkv), joined(dense_heads), inputs, roundings=1)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [16, 12])
def test_attention_matches_dense(where, kind, dim):
    for lengths in (None, [3, 0, 67, 1, 69], [1] * 140):
        for window in (None, 1, 5, 70):
            heads = [torch.randn(2, 70, count, dim, device=where).to(kind) for count in (4, 2, 2)]
            sequences, options = lengths and PackedSequences(lengths, where), {"window": window, "scale": 0.2}
            upstream = torch.randn_like(heads[0])
            ours = results_of(lambda *qkv: causal_attention(*qkv, sequences, **options), *heads, upstream=upstream)  # noqa: B023
            wide = [each.double() for each in heads]
            exact = results_of(lambda *qkv: dense_attention(*qkv, lengths, **options), *wide, upstream=upstream)  # noqa: B023
            # Together, since a token that sees only itself gives its query no gradient.
            assert_rounds_to(torch.cat(ours, 2), torch.cat(exact, 2), roundings=2)


@pytest.mark.parametrize("where", DEVICES)
def test_packed_attention_compiles_once_for_all_batches(where):
    heads = [torch.randn(1, 20, count, 16, device=where).half().requires_grad_() for count in (4, 2, 2)]
    compiled = torch.compile(causal_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for number, lengths in enumerate(([5, 15], [9, 4, 7], [8, 2, 6, 4])):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            ours = results_of(lambda *qkv: compiled(*qkv, PackedSequences(lengths, where), window=4), *heads)  # noqa: B023
        exact = results_of(lambda *qkv: dense_attention(*qkv, lengths, 4), *(x.double() for x in heads))  # noqa: B023
        assert_rounds_to(torch.cat(ours, 2), torch.cat(exact, 2), roundings=2)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("length", [1, 128])
def test_whole_rows_match_dense(where, length):
    heads = [torch.randn(2, length, count, 64, device=where).bfloat16() for count in (4, 2, 2)]
    exact = results_of(dense_attention, *(each.double() for each in heads))
    assert_rounds_to(torch.cat(results_of(causal_attention, *heads), 2), torch.cat(exact, 2), roundings=2)


def test_sequences_start_where_positions_jump():
    positions = torch.tensor([[0, 1, 0, 1, 2], [3, 4, 4, 9, 10]])
    sequences = PackedSequences.from_positions(positions)
    assert (sequences.lengths, sequences.offsets.tolist()) == ([2, 3, 2, 1, 2], [0, 2, 5, 7, 8, 10])


def test_bad_input_is_named():
    qkv, heads = torch.ones(1, 3, 12), torch.ones(1, 3, 2, 4)
    for call, message in (
        (lambda: rotary_qkv(qkv, 3, 1), "qkv must be"),
        (lambda: rotary_qkv(qkv, 1, 1, torch.ones(2, 4, 4)), "cos_sin must be"),
        (lambda: rotary_qkv(qkv, 1, 1, torch.ones(2, 3, 6)), "cos_sin must be"),
        (lambda: rotary_qkv(qkv, 1, 1, norm_weights=torch.ones(2, 3)), "norm_weights must be"),
        (lambda: causal_attention(heads[:, :2], heads, heads), "their shapes are"),
        (lambda: causal_attention(heads, heads, heads, window=0), "window must be"),
        (lambda: causal_attention(heads, heads, heads, PackedSequences([2, 2])), "have 4 tokens"),
        (lambda: PackedSequences([2, -1]), "not negative"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
