"""Finding what can be sharded in a model that has no entry among the families, by trying its own code.

Nothing here changes the model. What fails its trial stays replicated, with the reason in the plan.
"""

import inspect
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from tpembed.models import _vocabulary
from tpembed.models._discovery._blocks import plan_block
from tpembed.models._discovery._skeleton import (
    TOKENS,
    Call,
    features,
    has_stacked_weights,
    kind_of,
    record_calls,
    skeleton,
    structural_copy,
)
from tpembed.models._plan import BlockPlan, ModelPlan
from tpembed.nn._experts_source import check_experts
from tpembed.nn._mlp_source import GATE_UP, mlp_activation
from tpembed.nn._source import check_plain, check_unmodified

# What models call a gated MLP's gate, up and down projections.
_GATED = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def without_adapters(model: nn.Module) -> Any:
    """A view of the model as `parallelize` sees it while it has lifted the adapters."""
    return structural_copy(model, _innermost)


def _innermost(module: nn.Module) -> nn.Module:
    children = map(module._modules.get, ("token_adapter", "base_layer", "original_module"))
    inner = next((each for each in children if each is not None), None)
    return module if inner is None else _innermost(inner)


def with_vocabulary(plan: ModelPlan, model: Any) -> ModelPlan:
    """Add a transformers model's embedding and head, as far as they can be sharded."""
    paths = {module: path for path, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    plan = replace(plan, embedding=paths.get(embedding), head=paths.get(head) if isinstance(head, nn.Module) else None)
    more = [path for module, path in paths.items() if path.endswith(".embed_tokens_per_layer")]
    plan = replace(plan, more_embeddings=tuple(more))
    is_tied = plan.head is not None and getattr(head, "weight", 0) is getattr(embedding, "weight", 1)
    groups = [("embedding", "head")] if is_tied else [("embedding",), ("head",)]
    for fields in (*groups, ("more_embeddings",)):
        alone = ModelPlan(**{each: getattr(plan, each) for each in fields})
        try:
            _vocabulary.check(model, alone)
            alone.check_ties(model)
        except NotImplementedError as refusal:
            reasons = dict.fromkeys(alone.paths(), str(refusal))
            defaults = {each: getattr(ModelPlan, each) for each in fields}
            plan = replace(plan, replicated=plan.replicated | reasons, **defaults)
    return plan


def with_layers(plan: ModelPlan, model: nn.Module, ranks: int, attention: bool) -> ModelPlan:
    """Add what the decoder's layers hold, besides the parts that the plan already has."""
    assert plan.decoder is not None
    decoder, prefix = model.get_submodule(plan.decoder), plan.decoder and f"{plan.decoder}."
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    taken, kinds, replicated = set(plan.paths()), dict[object, list[str]](), dict(plan.replicated)
    for path, module in decoder.named_modules():
        is_new = prefix + path not in taken and re.search(r"\.\d+($|\.)", path)
        if is_new and (_is_candidate(module) or has_stacked_weights(module)):
            if any(uses[id(each)] > 1 for each in module.parameters()):
                replicated[_short(path)] = "several layers share its weights"
            else:
                kinds.setdefault(kind_of(path, module), []).append(path)
    mlps, experts, tried = list(plan.mlps), [], {}
    for paths in kinds.values():
        module = decoder.get_submodule(paths[0])
        names = _gated_projections(module)
        if has_stacked_weights(module):
            try:
                for path in paths:
                    check_experts(decoder.get_submodule(path), "it")
                experts += [prefix + each for each in paths]
            except NotImplementedError as refusal:
                replicated[_short(paths[0])] = str(refusal)
        elif (
            names is not None
            and (names == plan.projections or not mlps)
            and all(_is_swiglu(decoder.get_submodule(each), names) for each in paths)
        ):
            plan = replace(plan, projections=names)
            mlps += [prefix + each for each in paths]
        elif ranks > 1 and (attention or not _is_attention(module)):
            tried[paths[0]] = paths
        elif ranks > 1:
            replicated["attention"] = "attention=False"
    blocks = {}
    for first, result in _try_blocks(
        decoder, {each: _is_attention(decoder.get_submodule(each)) for each in tried}, ranks, _run_decoder
    ).items():
        for path in tried[first]:
            if isinstance(found := _checked(decoder.get_submodule(path), result), BlockPlan):
                blocks[prefix + path] = found
            else:
                replicated[_short(path)] = found
    order = {path: place for place, (path, _) in enumerate(model.named_modules())}
    return replace(
        plan,
        mlps=tuple(sorted(mlps, key=order.__getitem__)),
        experts=tuple(experts),
        blocks=blocks,
        replicated=replicated,
    )


def named_blocks(model: nn.Module, paths: dict[str, bool], ranks: int) -> dict[str, BlockPlan]:
    """The plans for blocks that a user has named, each with whether it is attention. Raises if one cannot be split."""
    firsts: dict[object, str] = {}
    first_of = {path: firsts.setdefault(kind_of(path, model.get_submodule(path)), path) for path in paths}
    results = _try_blocks(model, {path: paths[path] for path in firsts.values()}, max(ranks, 2), _run_model)
    blocks = {}
    for path, first in first_of.items():
        module = model.get_submodule(path)
        if not isinstance(found := _checked(module, results[first]), BlockPlan):
            raise NotImplementedError(
                f"{path}, a {type(module).__name__}, cannot be split, because {found}; to shard only its weights, name "
                "its linear layers with columns= and rows="
            )
        blocks[path] = found
    return blocks


def is_ungated(mlp: nn.Module) -> bool:
    return sum(features(child) is not None for child in mlp.children()) == 2 and GATE_UP not in mlp._modules


def check_linear(linear: nn.Module, name: str) -> None:
    if isinstance(linear, nn.Linear) or features(linear) is None:
        check_plain(linear, nn.Linear, name)
    else:
        check_unmodified(linear, name)


def _is_candidate(module: nn.Module) -> bool:
    linears = [sizes for child in module.children() if (sizes := features(child))]
    if len(linears) < 2 or any(map(has_stacked_weights, module.modules())):
        return False
    # A layer that holds its MLP's matrices itself, as OPT's does, and not only some small gate.
    holds_attention = any(_is_attention(child) for child in module.children()) and not _is_attention(module)
    return not holds_attention or any(outputs > inputs for inputs, outputs in linears[:1])


def _is_attention(module: nn.Module) -> bool:
    return bool(re.search(r"Attention|Attn|MLA$", type(module).__name__))


def _short(path: str) -> str:
    """The same for all layers."""
    return re.sub(r"^.*?\.\d+\.", "", path) if not path[-1].isdigit() else "the MLP of each layer"


def _gated_projections(module: nn.Module) -> tuple[str, ...] | None:
    return next((names for names in _GATED if all(name in module._modules for name in names)), None)


def _is_swiglu(module: nn.Module, names: tuple[str, ...]) -> bool:
    try:
        mlp_activation(module, "the MLP", projections=names)
    except (NotImplementedError, ValueError):
        return False
    return len(inspect.signature(module.forward).parameters) == 1


def _try_blocks(
    root: nn.Module, paths: dict[str, bool], ranks: int, run: Callable[[Any], object]
) -> dict[str, BlockPlan | str]:
    """For each block, its plan or the reason why it has none."""
    results: dict[str, BlockPlan | str] = {
        path: "it has a convolution"
        for path in paths
        if any(isinstance(each, nn.modules.conv._ConvNd) for each in root.get_submodule(path).modules())
    }
    if not (paths := {path: kind for path, kind in paths.items() if path not in results}):
        return results
    with _in_isolation():
        calls = record_calls(twin := skeleton(root), paths, run)
        for path, is_attention in paths.items():
            block = twin.get_submodule(path)
            try:
                results[path] = plan_block(block, calls.get(path) or [_plain_call(block)], is_attention, ranks)
            except NotImplementedError as refusal:
                results[path] = str(refusal)
            except Exception as error:
                results[path] = f"its code raised {error!r:.200} when it was tried on the CPU"
    return results


@contextmanager
def _in_isolation() -> Iterator[None]:
    """The caller's modes do not reach a trial, and a trial changes neither the caller's generators nor its logs."""
    dtype = torch.get_default_dtype()
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)


def _run_decoder(decoder: Any) -> None:
    """A prompt, and then one step of decoding."""
    run = partial(decoder, use_cache=True, return_dict=True)
    output = run(input_ids=torch.zeros(1, TOKENS, dtype=torch.long))
    name = next(name for name in ("cache", "past_key_values") if output.get(name) is not None)
    run(input_ids=torch.zeros(1, 1, dtype=torch.long), **{name: output[name]})


def _run_model(model: Any) -> None:
    model(torch.zeros(1, TOKENS, dtype=torch.long))


def _plain_call(block: nn.Module) -> Call:
    """For a block that the model's run did not reach."""
    if len(inspect.signature(block.forward).parameters) != 1:
        raise NotImplementedError("it was not called when the model was tried on a few tokens")
    first: Any = next((each for each in block.children() if hasattr(each, "in_features")), None)
    if first is None:
        raise NotImplementedError("it has no linear layers")
    return Call((torch.randn(1, TOKENS, first.in_features),), {})


def _checked(block: nn.Module, result: BlockPlan | str) -> BlockPlan | str:
    """A skeleton has none of the hooks and patches that the real block may have."""
    if isinstance(result, BlockPlan):
        try:
            if "forward" in vars(block):
                raise NotImplementedError("it has a patched forward")
            for name in (*result.columns, result.output):
                check_linear(block.get_submodule(name), name)
        except NotImplementedError as refusal:
            return str(refusal)
    return result
