"""What people do to any module, done to the ragged, quantized and keyed lookups, with and without a mesh."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from support import NO_BATCHING, NO_FORWARD_MODE, NO_FUNCTORCH, assert_outcome, seeded_mesh, whole
from support.lookup_cases import CASES, TRAINABLE, KeyedCase, RaggedCase, SparseCase, SpreadCase
from tpembed import KeyedEmbedding, QuantizedEmbedding, RaggedBatch, RaggedEmbedding
from tpembed.ops.lookup.keyed import _index
from tpembed.testing import run_ranks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def a_copy_is_independent(make, duplicate=copy.deepcopy):
    case, other = make(), make()
    module = case.module()
    with torch.no_grad():
        case.check(module)
    twin = duplicate(module)
    case.check(twin)
    twin.load_state_dict(other.state)
    other.check(twin)
    case.check(module)


def casts_change_the_output(make):
    case = make()
    module = case.module()
    case.check(module.double(), torch.float64)
    case.check(module.half(), torch.float16)
    case.check(module.to(case.device, torch.float32))


def inference_mode_leaves_it_trainable(make):
    case, other = make(), make()
    module = case.module()
    with torch.inference_mode():
        case.check(module)
        module.load_state_dict(other.state)
        other.check(module)
    other.check(module)


def it_is_built_and_filled_in_inference_mode(make):
    case, other = make(), make()
    with torch.inference_mode():
        built = case.module()
        modules = [built, copy.deepcopy(built), case.blank("meta").to_empty(device=case.device)]
        for module in modules:
            module.load_state_dict(case.state)
            case.check(module)
            # In place, as `torch.distributed.checkpoint.load` writes.
            source = other.module().state_dict()
            for name, tensor in module.state_dict().items():
                tensor.copy_(source[name])
            other.check(module)
    other.check(built)


def dense_state_is_assigned(make):
    case = make()
    module = case.blank("meta")
    module.load_state_dict(copy.deepcopy(case.state), assign=True)
    case.check(module)
    torch.testing.assert_close({name: whole(value) for name, value in module.state_dict().items()}, case.state)


def functional_call_uses_the_given_state(make):
    case = make()
    module = case.module()
    for other in (make(), make()):
        # Freed after each call, so the next tensors may have the same addresses.
        state = other.module().state_dict()
        with torch.no_grad():
            other.check(partial(lambda state, *inputs: functional_call(module, state, inputs), state))
        del state
    case.check(module)


def checkpointing_recomputes_it(make):
    case = make()
    module, one = case.module(), torch.ones((), device=case.device, requires_grad=True)
    for reentrant in (True, False):
        region = partial(checkpoint, lambda one, *inputs: module(*inputs) * one, one, use_reentrant=reentrant)
        case.check(module, call=region)


def the_output_can_be_changed_in_place(make):
    case = make()
    module = case.module()
    case.check(module, call=lambda *inputs: module(*inputs).mul_(1))


def autocast_changes_nothing(make):
    case = make()
    with torch.autocast(case.device, torch.bfloat16):
        case.check(case.module())


HABITS = [
    a_copy_is_independent,
    casts_change_the_output,
    inference_mode_leaves_it_trainable,
    it_is_built_and_filled_in_inference_mode,
    dense_state_is_assigned,
    functional_call_uses_the_given_state,
    checkpointing_recomputes_it,
    the_output_can_be_changed_in_place,
    autocast_changes_nothing,
]


@pytest.mark.parametrize("kind", [*CASES, SparseCase])
@pytest.mark.parametrize("habit", HABITS)
def test_without_a_mesh(habit, kind):
    habit(partial(kind, DEVICE))


def on_a_mesh(habit):
    mesh, device = seeded_mesh()
    for kind in (*CASES, SparseCase, SpreadCase):
        habit(partial(kind, device, mesh))


@pytest.mark.ranks
@pytest.mark.parametrize("habit", HABITS)
def test_on_a_mesh(habit):
    run_ranks(on_a_mesh, 2, args=[habit])


@pytest.mark.parametrize("kind", CASES)
def test_pickling_without_a_mesh(kind, device):
    a_copy_is_independent(partial(kind, device), saved_and_loaded)
    a_copy_is_independent(partial(kind, device), lambda module: pickle.loads(pickle.dumps(module)))


def pickling_is_refused():
    mesh, device = seeded_mesh()
    for kind in CASES:
        case = kind(device, mesh)
        with pytest.raises(TypeError, match="on a mesh cannot be pickled"):
            saved_and_loaded(case.module())


@pytest.mark.ranks
def test_pickling_on_a_mesh():
    run_ranks(pickling_is_refused, 2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copied_batch_is_independent(duplicate):
    case = RaggedCase(DEVICE)
    module, (ids, batch) = case.module(), case.inputs()
    twin = duplicate(batch)
    batch.update([1])
    case.check(module, call=lambda *_: module(ids, twin))


def test_a_batch_from_inference_mode_is_updated_and_trained_on():
    case = RaggedCase(DEVICE)
    module = case.module()
    with torch.inference_mode():
        batch = RaggedBatch.from_lengths([1], pad_to=len(case.ids), device=DEVICE).update([2])
    batch.update(case.lengths, case.seen)
    case.check(module, call=lambda ids, _: module(ids, batch))


def test_compiled_code_builds_a_batch_and_keeps_its_gradient_through_an_update():
    torch.compiler.reset()
    case = RaggedCase(DEVICE)
    module, counts = case.module(), torch.tensor([case.lengths, case.seen], device=DEVICE)
    compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
    building = compiled(lambda ids, _: module(ids, RaggedBatch.from_lengths(counts[0], counts[1], pad_to=6)))
    case.check(module, call=building)
    with torch.inference_mode():
        case.check(module, call=building)
    case.check(module, call=lambda ids, batch: (compiled(module)(ids, batch), batch.update([1, 1]))[0])


def test_keys_inserted_in_inference_mode_or_a_checkpoint_keep_their_rows():
    module, keys = KeyedEmbedding(4, 1, missing="insert", device=DEVICE), torch.tensor([9, 5, 9, 2, 7], device=DEVICE)
    with torch.inference_mode():
        module(keys[:1])
    one = torch.ones((), device=DEVICE, requires_grad=True)
    parts = [
        checkpoint(lambda one, keys: module(keys) * one, one, part, use_reentrant=reentrant)
        for part, reentrant in ((keys[:3], True), (keys[2:], False))
    ]
    torch.cat(parts).sum().backward()
    assert module.row_keys.tolist() == [9, 5, 2, 7] and module.weight.grad.flatten().tolist() == [3, 1, 1, 1]


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("form", ["trainable", "frozen", "compiled"])
def test_a_batch_updated_before_recomputation_is_refused(reentrant, form):
    case = RaggedCase(DEVICE)
    module, (ids, batch) = case.module().requires_grad_(form != "frozen"), case.inputs()
    lookup = torch.compile(module, backend="aot_eager") if form == "compiled" else module
    one = torch.ones((), device=DEVICE, requires_grad=True)

    def step(update_inside=False):
        def region(one):
            return lookup(ids, batch.update(case.lengths, case.seen) if update_inside else batch) * one

        return checkpoint(region, one, use_reentrant=reentrant).sum()

    early = step()
    batch.update([1])
    with pytest.raises(RuntimeError, match="updated after the forward pass"):
        early.backward()
    for update_inside in (True, False):
        one.grad = None
        batch.update(case.lengths, case.seen)
        step(update_inside).backward()
        torch.testing.assert_close(one.grad, case.dense(case.state).sum())


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_compiled_table_notices_other_keys_and_indexes_them_once(backend, monkeypatch):
    torch.compiler.reset()
    case, other = KeyedCase(DEVICE), KeyedCase(DEVICE)
    module, builds, place = case.module(), [], _index._place
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    monkeypatch.setattr(_index, "_place", lambda *args: (builds.append(1), place(*args)))
    with torch.no_grad():
        functional_call(module, other.state, other.inputs())
        case.check(compiled)
        for name, tensor in module.state_dict().items():
            tensor.copy_(other.state[name])
        for _ in range(3):
            other.check(compiled)
    assert len(builds) == 3


@pytest.mark.parametrize("kind", [*TRAINABLE, SparseCase])
def test_a_second_derivative_is_refused(kind):
    case = kind(DEVICE)
    module = case.module()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(module(*case.inputs()).square().sum(), module.weight, create_graph=True)


@pytest.mark.parametrize(
    ("kind", "name"), [(RaggedCase, "weight"), (RaggedCase, "position_weight"), (KeyedCase, "weight")]
)
def test_forward_mode_is_refused(kind, name, device):
    case = kind(device)
    module, table = case.module().requires_grad_(False), case.state[name]
    module(*case.inputs())
    with forward_ad.dual_level(), pytest.raises((NotImplementedError, RuntimeError), match=r"forward.(mode|AD)"):
        functional_call(module, {name: forward_ad.make_dual(table, torch.ones_like(table))}, case.inputs())


@pytest.mark.parametrize("kind", CASES)
def test_function_transforms_are_refused(kind, backend, device):
    case = kind(device)
    module, (ids, *rest) = case.module().requires_grad_(False), case.inputs()
    name, table = next(iter(case.state.items()))
    module(ids, *rest)

    def ours(table):
        return functional_call(module, {name: table}, (ids, *rest))

    def dense(table):
        return case.dense({**case.state, name: table})

    transforms = [
        lambda lookup: torch.func.grad(lambda table: lookup(table).sum())(table),
        lambda lookup: torch.func.jvp(lookup, (table,), (table,)),
        lambda lookup: torch.vmap(lookup)(torch.stack([table, table.flip(0)])),
    ]
    # The keyed lookup's index is searched first, and a kernel cannot be given a transform's tensors.
    first_two = [NO_FUNCTORCH] * 2 if kind is RaggedCase else [NO_FUNCTORCH, NO_FORWARD_MODE]
    refusals = [*([NO_BATCHING] * 2 if kind is KeyedCase and backend == "triton" else first_two), NO_BATCHING]
    for transform, refusal in zip(transforms, refusals, strict=True) if table.is_floating_point() else ():
        assert_outcome(partial(transform, ours), partial(transform, dense), refusal)
    assert_outcome(lambda: torch.vmap(lambda ids: module(ids, *rest))(ids.expand(2, -1)), None, NO_BATCHING)


def test_repr_shows_every_setting():
    tables = nn.Embedding(7, 4, padding_idx=1), nn.Embedding(5, 4)
    described = [
        RaggedEmbedding.from_modules(*tables, position_offset=2),
        RaggedBatch.from_lengths([2, 1], pad_to=8),
        QuantizedEmbedding(7, 4, layout="torch4", padding_idx=0).half(),
        KeyedEmbedding(7, 4, padding_idx=0, missing="insert", sparse=True),
        KeyedEmbedding(7, 4, dtype=torch.int8),
    ]
    assert list(map(repr, described)) == [
        "RaggedEmbedding(7, 4, max_positions=5, position_offset=2, on_invalid='error', padding_idx=1)",
        "RaggedBatch(room for 8 tokens of 8 sequences, device=cpu)",
        "QuantizedEmbedding(7, 4, layout='torch4', padding_idx=0, dtype=torch.float16)",
        "KeyedEmbedding(7, 4, padding_idx=0, missing='insert', sparse=True)",
        "KeyedEmbedding(7, 4, dtype=torch.int8)",
    ]
