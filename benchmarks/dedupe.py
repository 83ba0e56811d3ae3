"""The bytes that the embedding hands its collective, and its time, with and without `dedupe`, on real text.

python -m benchmarks.dedupe    # two ranks: NCCL if there is a GPU, which they may share, and gloo if not
"""

import re
import statistics
import time
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.distributed as dist

import tpembed
from tpembed.testing import run_ranks

TOKENS, VOCAB, WIDTH, ROUNDS = 8192, 128256, 4096, 9


def text_ids() -> torch.Tensor:
    """The words and punctuation of Python's help topics, which need no tokenizer to be downloaded."""
    words = re.findall(r"\w+|[^\w\s]", "\n".join(topics.values()))[:TOKENS]
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    return torch.tensor([numbers[word] for word in words])


@torch.no_grad()
def measure() -> dict[bool, tuple[int, float]]:
    mesh = tpembed.init_mesh()
    ids = text_ids().to(mesh.device_type)
    module = tpembed.VocabParallelEmbedding(VOCAB, WIDTH, mesh=mesh, dtype=torch.bfloat16)
    expected = module(ids)
    sent, seconds = {}, {False: [0.0] * ROUNDS, True: [0.0] * ROUNDS}
    for module.dedupe in (False, True):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
            assert torch.equal(module(ids), expected)
        sent[module.dedupe] = sum(call.args[0].nbytes for call in counted.call_args_list)
    for turn in range(ROUNDS):
        for module.dedupe in (False, True):
            start = time.perf_counter()
            # Reading a value waits for the device.
            module(ids)[-1, -1].item()
            seconds[module.dedupe][turn] = time.perf_counter() - start
    return {dedupe: (sent[dedupe], statistics.median(seconds[dedupe])) for dedupe in sent}


if __name__ == "__main__":
    for dedupe, (sent, seconds) in run_ranks(measure, 2)[0].items():
        print(f"dedupe={dedupe}: {sent / 2**20:.1f} MiB, {seconds * 1e3:.1f} ms")
