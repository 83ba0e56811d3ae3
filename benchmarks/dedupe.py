"""The bytes that the embedding hands its collective, and its time, with and without `dedupe`, on real text.

python -m benchmarks.dedupe    # alone, and also without a GPU
"""

import gc
import statistics
import time
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import tpembed
from benchmarks import data, text, timing
from benchmarks.records import DedupeRecord, ExchangeRecord
from benchmarks.report.studies import dedupe_section
from tpembed.distributed import _collectives
from tpembed.testing import run_ranks

NAME = "dedupe on two ranks"
WIDTH, ROUNDS = 4096, 7


def measure(device: torch.device, smoke: bool) -> DedupeRecord:
    # The ranks need room on a GPU that earlier cases have filled.
    gc.collect()
    torch.cuda.empty_cache()
    tokenized, width = text.read_ids(), 8 if smoke else WIDTH
    ids = tokenized["ids"]
    exchanges = run_ranks(_exchanges, 2, args=[ids, tokenized["vocab"], width], device_type=device.type)[0]
    return DedupeRecord(
        text=tokenized["text"],
        tokens=len(ids),
        distinct=len(set(ids)),
        width=width,
        plain=exchanges["plain"],
        dedupe=exchanges["dedupe"],
    )


def _links() -> dict[str, Any]:
    """A mesh or a group for each way that the two ranks can talk."""
    links: dict[str, Any] = {"gloo over loopback sockets, on the CPU": dist.new_group(backend="gloo")}
    if dist.get_backend() == "nccl":
        shared = torch.cuda.device_count() == 1
        links["NCCL over loopback sockets, sharing one GPU" if shared else "NCCL, on two GPUs"] = tpembed.init_mesh()
    return links


@torch.no_grad()
def _exchanges(id_list: list[int], vocab: int, width: int) -> dict[str, ExchangeRecord]:
    exchanges = {setting: ExchangeRecord(bytes=0, ms={}) for setting in ("plain", "dedupe")}
    for link, mesh in _links().items():
        module = tpembed.VocabParallelEmbedding(vocab, width, mesh=mesh, dtype=data.DTYPE)
        ids = torch.tensor(id_list, device=module.weight.device)
        expected = module(ids)
        for setting, exchange in exchanges.items():
            module.dedupe = setting == "dedupe"
            exchange["bytes"] = _bytes_exchanged(module, ids, expected)
        samples: dict[str, list[float]] = {setting: [] for setting in exchanges}
        for setting in timing.turns(list(exchanges), ROUNDS):
            module.dedupe = setting == "dedupe"
            start = time.perf_counter()
            # Reading a value waits for the device.
            module(ids)[-1, -1].item()
            samples[setting].append((time.perf_counter() - start) * 1e3)
        for setting, exchange in exchanges.items():
            exchange["ms"][link] = statistics.median(samples[setting])
    return exchanges


def _bytes_exchanged(module: torch.nn.Module, ids: torch.Tensor, expected: torch.Tensor) -> int:
    with mock.patch.object(_collectives, "start_all_reduce", wraps=_collectives.start_all_reduce) as all_reduce:
        if not torch.equal(module(ids), expected):
            raise RuntimeError("the lookup gave other bits than the plain exchange")
    if not all_reduce.called:
        raise RuntimeError("the lookup made no all-reduce, the only collective that is counted")
    return sum(call.args[1].nbytes for call in all_reduce.call_args_list)


if __name__ == "__main__":
    print(dedupe_section(measure(torch.device("cuda" if torch.cuda.is_available() else "cpu"), smoke=False)))
