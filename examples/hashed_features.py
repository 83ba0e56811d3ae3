"""Train a click model on hashed feature ids, with no vocabulary: a feature gets its row when it first appears.

python examples/hashed_features.py

The clicks are synthetic. Each feature has a hidden effect on their log-odds, which the model has to recover.
"""

import hashlib

import torch
import torch.nn.functional as F

import tpembed

FIELDS = {"user": 1000, "item": 300, "city": 20}
BATCH, STEPS, WIDTH = 512, 200, 8


def feature_key(feature: str) -> int:
    """63 bits that, unlike Python's `hash`, are the same in every process."""
    return int.from_bytes(hashlib.blake2b(feature.encode(), digest_size=8).digest(), "little") >> 1


def main() -> None:
    torch.manual_seed(0)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    keys = torch.tensor([feature_key(f"{field}={value}") for field, count in FIELDS.items() for value in range(count)])
    effects = 1.5 * torch.randn(len(keys))

    def draw(size: int) -> tuple[torch.Tensor, torch.Tensor]:
        fields = torch.arange(len(keys)).split(list(FIELDS.values()))
        features = torch.stack([field[torch.randint(len(field), (size,))] for field in fields], dim=1)
        return keys[features], effects[features].sum(1).sigmoid().bernoulli()

    table = tpembed.KeyedEmbedding(4096, WIDTH, missing="insert", sparse=True)
    torch.nn.init.normal_(table.weight, std=0.01)
    head = torch.nn.Linear(WIDTH, 1)
    optimizers = [torch.optim.SparseAdam(table.parameters(), lr=0.02), torch.optim.Adam(head.parameters(), lr=0.01)]

    def loss_on(size: int) -> torch.Tensor:
        features, clicks = draw(size)
        return F.binary_cross_entropy_with_logits(head(table(features).sum(1)).squeeze(1), clicks)

    for step in range(STEPS):
        loss = loss_on(BATCH)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.3f}, {table.num_keys} of {table.capacity} rows in use")

    # In eval mode, a feature that training never saw gives zeros.
    table.eval()
    print(f"loss on new clicks: {loss_on(20 * BATCH).item():.3f}")


if __name__ == "__main__":
    main()
