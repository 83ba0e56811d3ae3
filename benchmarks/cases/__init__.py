"""The families of cases. Each is a module with a `cases(smoke)` function; list a new one in `FAMILIES`."""

from importlib import import_module

from benchmarks.case import Case

FAMILIES = (
    "lookup",
    "lookup_backward",
    "ragged",
    "quantized",
    "keyed",
    "keyed_training",
    "swiglu",
    "mlp",
    "shared_gpu",
    "mlp_inference",
    "experts",
    "loss",
    "post_training",
    "odd_sizes",
    "tensor_parallel",
    "whole_step",
    "training_loop",
    "lora",
)


def all_cases(smoke: bool) -> list[Case]:
    return [case for family in FAMILIES for case in import_module(f"{__name__}.{family}").cases(smoke)]
