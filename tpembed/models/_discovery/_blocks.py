"""Finding how a block's own code can run on a part of its units, and checking that on a skeleton.

A unit is a head of attention, or an intermediate feature of an MLP. The block's last linear layer takes all units.
Gradients from one unit show which outputs of the other linear layers belong to it. Then each rank's part is tried.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.overrides import TorchFunctionMode

from tpembed.distributed._redistribution import take_spans
from tpembed.models._attention import _cache
from tpembed.models._blocks._norms import check_norm_over_heads
from tpembed.models._blocks._units import HEAD_COUNTS, call_on_narrow_input, own_settings, spans_of, split_units
from tpembed.models._discovery._skeleton import Call, StandIn, is_cache
from tpembed.models._plan import BlockPlan, Run

Tensor = torch.Tensor


class _Trace(NamedTuple):
    """One call of a block."""

    # Each linear layer's input and output, in the order of their calls.
    linears: dict[str, tuple[Tensor, Tensor]]
    # What the block returns, or leaves in its arguments, besides attention maps and the cache.
    results: list[Tensor]
    # The arguments, whose gradients must be whole.
    inputs: list[Tensor]
    cache: Any


def plan_block(block: Any, calls: list[Call], is_attention: bool, ranks: int) -> BlockPlan:
    """`block` is part of a skeleton. Raises `NotImplementedError` with the reason if it cannot be split."""
    first = next(iter(inspect.signature(block.forward).parameters), None)
    if not calls[0].args and not (first == "hidden_states" and first in calls[0].kwargs):
        raise NotImplementedError("it does not take the hidden states first")
    joint_norms = _bypass_joint_norms(block) if is_attention else {}
    whole = _traces(block, calls, is_attention)
    *_, output = whole[0].linears
    width, refusal = whole[0].linears[output][0].shape[-1], "its number of heads is unknown"
    for units in _head_counts(block, width) if is_attention else [width]:
        try:
            plan = _read_dependencies(block, whole[0], units, is_attention)
            plan = replace(
                plan, joint_norms={norm: source for norm, source in joint_norms.items() if source in plan.columns}
            )
            return _with_draws(block, calls[0], _tried_on_ranks(block, calls, whole, plan, ranks))
        except NotImplementedError as error:
            refusal = str(error)
    raise NotImplementedError(refusal)


def _head_counts(block: Any, width: int) -> list[int]:
    counts = [
        width // size for name in ("v_head_dim", "head_dim") if type(size := getattr(block, name, 0)) is int and size
    ]
    counts += [getattr(owner, name, 0) for owner in (block, getattr(block, "config", None)) for name in HEAD_COUNTS]
    return [
        count
        for count in dict.fromkeys(each for each in counts if type(each) is int)
        if count > 0 and width % count == 0
    ]


def _bypass_joint_norms(block: nn.Module) -> dict[str, str]:
    """An RMSNorm on all of a projection's outputs has a sharded form. The result gets each, with its projection."""
    found: dict[str, str] = {}
    linears = {name: child for name, child in block.named_children() if isinstance(child, StandIn)}

    def bypass(name: str, norm: Any) -> None:
        def forward(x: Tensor) -> Tensor:
            for source, linear in linears.items():
                if linear.log and linear.out_features == len(norm.weight) and torch.equal(linear.log[-1][1], x):
                    found[name] = source
                    return x
            return type(norm).forward(norm, x)

        vars(norm)["forward"] = forward

    for name, child in block.named_children():
        if hasattr(child, "variance_epsilon") and "weight" in child._parameters:
            try:
                check_norm_over_heads(child, name)
            except NotImplementedError:
                continue
            bypass(name, child)
    return found


def _traces(block: nn.Module, calls: list[Call], is_attention: bool) -> list[_Trace]:
    names = {module: name for name, module in block.named_modules() if isinstance(module, StandIn)}
    traces = []
    for args, kwargs in copy.deepcopy(calls):
        watched: Any = args, kwargs
        if is_attention:
            # It looks at its plain arguments in each call, but not into what other layers have left in a mapping.
            mappings = [each for each in (*args, *kwargs.values()) if isinstance(each, Mapping)]
            watched = args[:1] or kwargs["hidden_states"], mappings
        inputs = [each.requires_grad_() for each in _tensors(watched) if each.is_floating_point()]
        order: list[str] = []
        hooks = [
            each.register_forward_pre_hook(lambda linear, _, order=order: order.append(names[linear])) for each in names
        ]  # type: ignore[misc,index]
        for linear in names:
            linear.log = []
        try:
            result = block.forward(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
        if not order or len(set(order)) < len(order):
            raise NotImplementedError("it does not call each of its projections once")
        if is_attention and isinstance(result, tuple):
            result = [each for index, each in enumerate(result) if index != 1 or getattr(each, "ndim", 0) < 3]
        linears = {name: block.get_submodule(name).log[0] for name in order}  # type: ignore[index]
        cache = next(filter(is_cache, (*args, *kwargs.values())), None)
        traces.append(_Trace(linears, list(_tensors((result, args, kwargs))), inputs, cache))  # type: ignore[arg-type]
    return traces


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)


def _reached(roots: list[Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    """For each leaf that the roots depend on, which of its elements they depend on."""
    roots, leaves = (
        [each for each in roots if each.requires_grad],
        {name: each for name, each in leaves.items() if each.requires_grad},
    )
    if not roots or not leaves:
        return {}
    upstream = [torch.randn_like(each) for each in roots]
    grads = torch.autograd.grad(roots, list(leaves.values()), upstream, retain_graph=True, allow_unused=True)
    return {name: grad != 0 for name, grad in zip(leaves, grads, strict=True) if grad is not None}


def _columns(reached: Tensor) -> Tensor:
    return reached.reshape(-1, reached.shape[-1]).any(0)


def _read_dependencies(block: nn.Module, trace: _Trace, units: int, is_attention: bool) -> BlockPlan:
    *others, output = trace.linears
    joined, parameters = trace.linears[output][0], dict(block.named_parameters())
    leaves = {**{name: trace.linears[name][1] for name in others}, **parameters}
    leaves |= {f"its argument {number + 1}": each for number, each in enumerate(trace.inputs)}
    # What is computed for the units gets a part of its gradient on each rank, and everything else all of it.
    inside = _reached([joined], leaves)
    outside = _reached([*trace.results, *(trace.linears[name][0] for name in others)], leaves)
    of_first = _reached([joined[..., : joined.shape[-1] // units]], leaves)
    columns, shared_from, per_unit, per_head = {}, {}, [], []
    for name in inside:
        if name in others and "." not in name and name not in outside:
            columns[name] = _runs(name, _columns(of_first[name]))
        elif name in others and "." not in name and is_attention:
            # Latent attention: the last features are a part of every head's key.
            shared = _columns(inside[name])
            shared_from[name] = start = int(shared.int().argmax())
            if not shared[start:].all() or _columns(outside[name])[start:].any():
                raise NotImplementedError(f"the outputs of {name} are not used for separate heads alone")
        elif name in outside or name not in parameters:
            raise NotImplementedError(
                f"{name} is not used for separate {'heads' if is_attention else 'features'} alone"
            )
        elif "." in name:
            per_unit.append(name.partition(".")[0])
        elif is_attention and parameters[name].shape[:1] == (units,):
            per_head.append(name)
        else:
            raise NotImplementedError(f"it has a parameter of its own, {name}")
    counts = {run.count for runs in columns.values() for run in runs}
    groups = min(counts, default=0)
    if "." in output or units not in counts or len(counts) > 1 + is_attention or units % groups:
        raise NotImplementedError("its last projection does not take separate parts of the others' outputs")
    return BlockPlan(
        is_attention=is_attention,
        units=units,
        groups=groups,
        columns=columns,
        output=output,
        shared_from=shared_from,
        partial=tuple(dict.fromkeys(per_unit)),
        per_head=tuple(per_head),
    )


def _runs(name: str, of_first: Tensor) -> tuple[Run, ...]:
    """From the outputs that belong to the first unit. Those of the other units follow each of its runs."""
    edges = torch.diff(of_first.int(), prepend=torch.zeros(1), append=torch.zeros(1)).nonzero().flatten().tolist()
    starts, stops = edges[::2], edges[1::2]
    runs = [
        Run(start, stop - start, (end - start) // (stop - start))
        for start, stop, end in zip(starts, stops, [*starts[1:], len(of_first)], strict=False)
    ]
    if sum(run.width * run.count for run in runs) != len(of_first):
        raise NotImplementedError(f"it mixes the outputs of {name}")
    return tuple(runs)


def _tried_on_ranks(block: Any, calls: list[Call], whole: list[_Trace], plan: BlockPlan, ranks: int) -> BlockPlan:
    """The plan with the fewest changed settings by which every rank computes its part of the whole."""
    for level in ("counts", "widths", "config", "input")[: 3 + plan.is_attention]:
        plan = replace(plan, settings=level)  # type: ignore[arg-type]
        split = [own for own in dict.fromkeys(split_units(plan, ranks)) if own.queries]
        for own in split:
            traces = _on_a_rank(block, calls, plan, own)
            if traces is None or not all(_is_part_of(*pair, plan, own) for pair in zip(traces, whole, strict=True)):
                break
        else:
            assert traces is not None
            # Latent attention caches what comes before its heads.
            ours, theirs = (
                _cache.filled_layer(each[0].cache, getattr(block, "layer_idx", None)) for each in (traces, whole)
            )
            is_whole = ours is not None and ours.keys.shape == theirs.keys.shape and plan.groups > 1
            return replace(plan, caches_heads=not is_whole)
    raise NotImplementedError(
        f"its code gives other results on a part of its {'heads' if plan.is_attention else 'features'}"
    )


class _RefusingNoHeads(TorchFunctionMode):
    """Wrong settings can leave a block no heads. PyTorch 2.11's attention then divides by zero and ends the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = func is torch._C._nn.scaled_dot_product_attention
        if is_attention and not all(each.numel() for each in _tensors((args, kwargs))):
            raise ValueError("attention got an empty tensor")
        return func(*args, **(kwargs or {}))


def _on_a_rank(block: Any, calls: list[Call], plan: BlockPlan, own: Any) -> list[_Trace] | None:
    before = dict(vars(block))
    vars(block).update(own_settings(block, plan, own))
    if plan.settings == "input":
        vars(block)["forward"] = partial(call_on_narrow_input, block, plan, own, block.forward)
    for name, runs in plan.columns.items():
        getattr(block, name).spans = spans_of(runs, plan, own)
    try:
        per_head = {name: getattr(block, name)[own.queries.start : own.queries.stop] for name in plan.per_head}
        with _reparametrize_module(block, per_head), _RefusingNoHeads():
            return _traces(block, calls, plan.is_attention)
    except Exception:
        return None
    finally:
        vars(block).clear()
        vars(block).update(before)
        for name in plan.columns:
            getattr(block, name).spans = None


def _is_part_of(part: _Trace, whole: _Trace, plan: BlockPlan, own: Any) -> bool:
    if list(part.linears) != list(whole.linears) or len(part.results) != len(whole.results):
        return False
    inputs = {name: x for name, (x, _) in whole.linears.items()}
    width = inputs[plan.output].shape[-1] // plan.units
    inputs[plan.output] = take_spans(inputs[plan.output], -1, spans_of((Run(0, width, plan.units),), plan, own))
    found = (*(x for x, _ in part.linears.values()), *part.results)
    return all(
        ours.shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-3, atol=1e-4)
        for ours, theirs in zip(found, (*inputs.values(), *whole.results), strict=True)
    )


def _with_draws(block: nn.Module, call: Call, plan: BlockPlan) -> BlockPlan:
    """Find whether the block draws random numbers for its units in training. That must follow all its projections."""
    states = {}

    def note(name: str) -> Any:
        return block.get_submodule(name).register_forward_pre_hook(
            lambda *_: states.update({name: torch.get_rng_state()})
        )

    first, last = next(iter(plan.columns)), next(reversed(plan.columns))
    hooks = [note(name) for name in {first, last, plan.output}]
    try:
        _traces(block.train(), [call], plan.is_attention)
    finally:
        block.eval()
        for hook in hooks:
            hook.remove()
    if not torch.equal(states[first], states[last]):
        raise NotImplementedError("it draws random numbers between its projections")
    return replace(plan, draws=not torch.equal(states[last], states[plan.output]))
