"""Run as a script under compute-sanitizer: every lookup kernel, on tiles that overhang and rows at the tables' ends."""

import torch

from tpembed import KeyedEmbedding, QuantizedEmbedding, RaggedBatch, RaggedEmbedding, functional

if torch.cuda.is_available():
    torch.set_default_device("cuda")
ids = torch.arange(77) % 7
functional.sharded_embedding(ids, torch.randn(3, 40, requires_grad=True), 2).sum().backward()

for max_positions in (None, 5):
    ragged = RaggedEmbedding(6, 40, max_positions=max_positions, position_offset=-1, on_invalid="zeros")
    batch = RaggedBatch.from_lengths([30, 0, 40], [0, 0, 3], pad_to=77)
    ragged(ids, batch).sum().backward()
    batch.batch_metadata[0], batch.tokens_to_seq[3] = 1000, 1000
    with torch.no_grad():
        assert torch.equal(ragged(ids, batch), ragged(ids, batch))

for layout, width in (("paddle8", 40), ("torch8", 40), ("torch8", 7), ("torch4", 40), ("torch4", 6)):
    QuantizedEmbedding.from_float(torch.randn(7, width), layout=layout, padding_idx=1)(ids)

keyed = KeyedEmbedding(64, 40, missing="insert", sparse=True)
keys = torch.arange(77) % 64 << 32
keyed(keys).sum().backward()
assert not keyed.eval()(keys + 1).any()
print("every kernel ran")
