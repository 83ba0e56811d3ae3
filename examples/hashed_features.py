"""Train a click model on hashed feature ids, with no vocabulary: a feature gets its row when it first appears.

python examples/hashed_features.py
torchrun --nproc-per-node 2 examples/hashed_features.py

Each rank draws its own clicks, and holds a share of the table's rows and keys. The clicks are synthetic: each feature
has a hidden effect on their log-odds, which the model has to recover.
"""

import argparse
import hashlib

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from user_errors import exit_on_bad_input

import tpembed

FIELDS = {"user": 1000, "item": 300, "city": 20}
BATCH, STEPS, WIDTH = 512, 200, 8


def feature_key(feature: str) -> int:
    """64 bits that, unlike Python's `hash`, are the same in every process."""
    return int.from_bytes(hashlib.blake2b(feature.encode(), digest_size=8).digest(), "little", signed=True)


class ClickModel(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.table = tpembed.KeyedEmbeddingBag(
            4096,
            WIDTH,
            missing="insert",
            sparse=True,
            evict=True,
            negative_keys=True,
            batch_per_rank=True,
            init_std=0.01,
            mesh=mesh,
        )
        self.head = nn.Linear(WIDTH, 1, device=mesh.device_type)

    def forward(self, features: torch.Tensor, clicks: torch.Tensor) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(self.head(self.table(features)).squeeze(1), clicks)


def train(mesh: DeviceMesh, steps: int = STEPS) -> float:
    """Returns this rank's loss on new clicks."""
    replica, replicas = tpembed.data_rank(mesh)
    torch.manual_seed(0)
    keys = torch.tensor([feature_key(f"{field}={value}") for field, count in FIELDS.items() for value in range(count)])
    effects = 1.5 * torch.randn(len(keys))
    model = tpembed.data_parallel(ClickModel(mesh), mesh)
    optimizers = [
        tpembed.optim.SparseAdam(model.table.parameters(), lr=0.02),
        torch.optim.Adam(model.head.parameters(), lr=0.01),
    ]
    torch.manual_seed(1 + replica)

    def loss_on(size: int) -> torch.Tensor:
        fields = torch.arange(len(keys)).split(list(FIELDS.values()))
        features = torch.stack([field[torch.randint(len(field), (size,))] for field in fields], dim=1)
        clicks = effects[features].sum(1).sigmoid().bernoulli()
        return model(keys[features].to(mesh.device_type), clicks.to(mesh.device_type))

    for step in range(steps):
        loss = loss_on(max(BATCH // replicas, 1))
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if step % 50 == 0 and replica == 0:
            print(f"step {step}: loss {loss.item():.3f}, {model.table.num_keys} of {model.table.capacity} rows in use")

    # In eval mode, a feature that training never saw gives zeros.
    model.eval()
    with torch.no_grad():
        return loss_on(20 * BATCH).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--share-gpu", action="store_true", help="let several ranks use one GPU, to try it out")
    args = parser.parse_args()
    with exit_on_bad_input():
        mesh = tpembed.init_mesh(tp=1, device_type=args.device, share_gpu=args.share_gpu)
    loss = train(mesh)
    if mesh.get_rank() == 0:
        print(f"loss on new clicks: {loss:.3f}")


if __name__ == "__main__":
    main()
