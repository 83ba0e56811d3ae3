"""Per-rank state (the random generators and `extra`), and which rank inherits it when the layout changes."""

import logging
import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from tpembed.distributed._layout import Layout

_logger = logging.getLogger("tpembed")


def random_state(gpu: torch.device | None) -> dict[str, Any]:
    version, words, spare = random.getstate()
    state = {
        "python": (version, np.array(words, dtype=np.uint32), spare),
        "numpy": np.random.get_state(legacy=False),
        "cpu": torch.get_rng_state(),
    }
    return state if gpu is None else {**state, "cuda": torch.cuda.get_rng_state(gpu)}


def set_random_state(state: dict[str, Any], gpu: torch.device | None) -> None:
    if "python" in state:
        version, words, spare = state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    if "cpu" in state:
        torch.set_rng_state(state["cpu"])
    if "cuda" in state and gpu is not None:
        torch.cuda.set_rng_state(state["cuda"], gpu)


def take_first_peers_random_state(layout: Layout) -> None:
    """Give every TP rank all of the first one's generators: Python's, NumPy's and PyTorch's."""
    if layout.size > 1:
        device = layout.device(None)
        gpu = device if device.type == "cuda" else None
        parcel = [random_state(gpu)]
        dist.broadcast_object_list(parcel, group=layout.group, group_src=0, device=device)
        set_random_state(parcel[0], gpu)


def replica_numbers(first_peers: list[int]) -> list[int]:
    """Each rank's data-parallel replica, from each rank's first TP peer."""
    numbers = {first: number for number, first in enumerate(sorted(set(first_peers)))}
    return [numbers[first] for first in first_peers]


def inherit(saved: list[dict[str, Any]], replicas: list[int], rank: int) -> tuple[Any, dict[str, Any]]:
    """Pick the saved `extra` and generator states that `rank` loads. `replicas` has every rank's replica number."""
    if [each["replica"] for each in saved] == replicas:
        return saved[rank]["extra"], saved[rank]["random"]
    firsts = {each["replica"]: each for each in reversed(saved)}
    source = firsts.get(replicas[rank])
    same_replicas = set(firsts) == set(replicas)
    if rank == 0 and any(
        each["extra"] != (firsts[each["replica"]] if same_replicas else saved[0])["extra"] for each in saved
    ):
        _logger.warning(
            "tpembed: the ranks saved different values of extra, and the layout has changed; each rank gets that of "
            "its replica's first rank, and new replicas get that of rank 0"
        )
    if source is not None:
        return source["extra"], source["random"]
    # A generator that differed between replicas must still differ, so a new replica keeps its own.
    shared = {
        name: state
        for name, state in saved[0]["random"].items()
        if all(each["random"].get(name) == state for each in firsts.values())
    }
    return saved[0]["extra"], shared
