"""Everything that tpembed uses of DeepSpeed and Accelerate beyond their documented interfaces."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tpembed.distributed._mesh import DATA_DIMS, mesh_device
from tpembed.integrations.deepspeed._checkpoint import ZeroEngine
from tpembed.integrations.deepspeed._partitions import Span
from tpembed.integrations.deepspeed._steps import Steps
from tpembed.models._scope import attributes
from tpembed.nn._stock_guard import has_device_map

_logger = logging.getLogger("tpembed")
_stock_initialize = deepspeed.initialize
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_DYNAMIC_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def model_parallel_unit(mesh: DeviceMesh) -> SimpleNamespace:
    """Build DeepSpeed's `mpu`. Without one, it treats all ranks as replicas, and broadcasts rank 0's shards to them."""
    tp, data = mesh.get_group("tp"), mesh.get_group(max(DATA_DIMS, key=lambda dim: mesh[dim].size()))
    methods: dict[str, Any] = {}
    for kind, group in (("data", data), ("model", tp), ("tensor_model", tp)):
        methods[f"get_{kind}_parallel_group"] = lambda group=group: group
        methods[f"get_{kind}_parallel_rank"] = group.rank
        methods[f"get_{kind}_parallel_world_size"] = group.size
    return SimpleNamespace(**methods)


def read_config(config: Any) -> dict[str, Any]:
    if isinstance(config, dict):
        return config
    if not os.path.isfile(os.fspath(config)):
        raise FileNotFoundError(f"the DeepSpeed config {config} does not exist")
    return deepspeed.load_ds_config(os.fspath(config))


def validate(config: dict[str, Any], mesh: DeviceMesh) -> None:
    """Make DeepSpeed's own checks early, while the model is still untouched."""
    if (device_type := deepspeed.get_accelerator().device_name()) != mesh.device_type:
        raise ValueError(
            f"the mesh is on {mesh.device_type}, but DeepSpeed is on {device_type}; "
            f"set DS_ACCELERATOR={mesh.device_type}"
        )
    # Hide the ops, or on a CPU DeepSpeed spends a minute compiling a shared-memory all-reduce that only inference uses.
    with attributes(deepspeed.ops, __compatible_ops__={}):
        deepspeed.init_distributed(dist_init_required=False)
    try:
        deepspeed.DeepSpeedConfig(config, model_parallel_unit(mesh))
    except AssertionError as error:
        raise ValueError(f"DeepSpeed refuses the config: {error}") from error


def start_engine(mesh: DeviceMesh, **arguments: Any) -> tuple[Any, Any, Any, Any]:
    # DeepSpeed needs LOCAL_RANK, and would use it as the GPU's index if there were no `device_rank`.
    index = mesh_device(mesh).index or 0
    os.environ.setdefault("LOCAL_RANK", str(index))
    return _stock_initialize(args=SimpleNamespace(device_rank=index), mpu=model_parallel_unit(mesh), **arguments)


def find_partitions(
    engine: Any, model: nn.Module, mesh: DeviceMesh, sizes: dict[torch.Tensor, int], frozen: dict[str, torch.Tensor]
) -> ZeroEngine:
    """Find where each shard lies in ZeRO's flat tensors, and watch its steps.

    Args:
        sizes: Each shard's elements, without padding.
        frozen: By name, the frozen parameters in the optimizer's groups.
    """
    zero, spans = engine.optimizer, {}
    for group, (parameters, flat) in enumerate(zip(zero.bit16_groups, zero.bit16_groups_flat, strict=True)):
        for parameter in parameters:
            # Each is a view of the flat tensor. DeepSpeed's own map is wrong under `round_robin_gradients`.
            start = parameter.storage_offset() - flat.storage_offset()
            spans[parameter] = Span(group, start, sizes.get(parameter, parameter.numel()))
    partitions = ZeroEngine(model, mesh, zero.dp_process_group, zero.optimizer, spans, _EngineState(engine))
    own_parts = [parts[partitions.replicas.rank()] for parts in zero.parallel_partitioned_bit16_groups]
    partitions.steps = Steps(partitions, own_parts, frozen)
    _report_buckets(zero, partitions.steps)
    if zero.cpu_offload:
        _report_steps(zero, partitions.steps)
    return partitions


def _report_buckets(zero: Any, steps: Steps) -> None:
    """Both stages average every gradient through this one method."""
    reduce = zero.reduce_ipg_grads

    def report_and_reduce(comm_dtype: torch.dtype | None = None) -> None:
        buckets = [bucket for dtype, bucket in zero.ipg_buckets.items() if comm_dtype in (None, dtype)]
        steps.reducing([zero.bit16_groups[group][index] for bucket in buckets for group, index, _ in bucket.params])
        reduce(comm_dtype)

    zero.reduce_ipg_grads = report_and_reduce


def _report_steps(zero: Any, steps: Steps) -> None:
    """The hooks of the optimizer inside run before ZeRO has copied the new weights to the model."""
    step = zero.step

    def step_and_report(closure: Any = None) -> None:
        step(closure)
        if not zero.overflow:
            steps.stepped()

    zero.step = step_and_report


def _abandon_accumulation(engine: Any) -> None:
    """Drop the gradients of the micro-batches since the last step, as ZeRO does after an overflow."""
    zero = engine.optimizer
    engine.micro_steps, zero.micro_step_id = 0, -1
    zero.zero_grad()
    zero._release_preflattened_grad_buffers()
    for held in (zero.averaged_gradients, zero.all_grad_tensors):
        held.update(dict.fromkeys(held))
    if zero.cpu_offload:
        zero.reset_cpu_buffers()
        for kind in ("accumulated", "partition_only", "unpublished"):
            setattr(zero, f"_offload_{kind}_param_ids", set())


class _EngineState:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def describe(self) -> dict[str, Any]:
        scaler, scheduler = self._engine.optimizer.loss_scaler, self._engine.lr_scheduler
        state = {name: getattr(self._engine, name) for name in _COUNTERS}
        if scaler.dynamic:
            state["loss_scale"] = {name: getattr(scaler, name) for name in _DYNAMIC_SCALE}
        if scheduler is not None:
            state["scheduler"] = {"class": type(scheduler).__name__, "state": scheduler.state_dict()}
        return state

    def plan(self, saved: dict[str, Any] | None) -> Callable[[], None]:
        engine, scheduler, state = self._engine, self._engine.lr_scheduler, saved or {}
        scaler, schedule = engine.optimizer.loss_scaler, state.get("scheduler")
        if scheduler is not None and schedule is not None and schedule["class"] != type(scheduler).__name__:
            raise ValueError(f"the checkpoint's scheduler is {schedule['class']}, not {type(scheduler).__name__}")
        values = [(engine, name, state[name]) for name in _COUNTERS if state]
        if scaler.dynamic and "loss_scale" in state:
            values += [(scaler, name, state["loss_scale"][name]) for name in _DYNAMIC_SCALE]

        def restore() -> None:
            _abandon_accumulation(engine)
            for owner, name, value in values:
                setattr(owner, name, value)
            if scheduler is not None and schedule is not None:
                scheduler.load_state_dict(schedule["state"])
            elif scheduler is not None and engine.global_rank == 0:
                _logger.warning("tpembed: the checkpoint has no state for the engine's scheduler; restore it yourself")
            # `safe_get_full_optimizer_state` reads through views of the state tensors, which may be new.
            engine.optimizer._relink_hp_params_optimizer_state()

        return restore


@contextmanager
def accelerate_redirected(accelerator: Any, mesh: DeviceMesh, initialize: Callable[..., Any]) -> Iterator[None]:
    """Redirect `Accelerator.prepare`'s call of `deepspeed.initialize` to ours, since it cannot pass an `mpu`."""
    # Accelerate reads this mesh to give TP peers the same batches, also in loaders that are prepared later.
    accelerator.state.ds_device_mesh = mesh
    with attributes(deepspeed, initialize=initialize), attributes(accelerator, verify_device_map=has_device_map):
        yield
