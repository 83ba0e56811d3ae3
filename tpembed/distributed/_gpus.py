"""Choosing each rank's GPU. A launcher may show each rank other GPUs, so they are told apart by host and UUID."""

from collections import Counter, defaultdict
from typing import TypedDict


class Seat(TypedDict):
    """What a rank reports of itself."""

    host: str
    #: The UUIDs of the GPUs that it sees, by index.
    gpus: list[str]
    #: `None` if the launcher sets no `LOCAL_RANK`.
    local_rank: int | None
    may_share: bool


class Seating(TypedDict):
    #: By rank, the index of its GPU among those that it sees.
    indices: list[int]
    shared: bool
    hosts: int


def assign_gpus(seats: dict[int, Seat]) -> Seating:
    """Give each rank a GPU, or raise if it has none, or would share one without `may_share`."""
    ranks_on = Counter(seat["host"] for seat in seats.values())
    seen_alike: Counter[tuple[str, ...]] = Counter()
    users, indices = defaultdict(list), []
    for rank, seat in sorted(seats.items()):
        host, gpus = seat["host"], seat["gpus"]
        if not gpus:
            raise ValueError(f"device_type='cuda' needs a GPU, but rank {rank} on {host} sees 0 GPUs")
        view = (host, *gpus)
        place = seen_alike[view] if seat["local_rank"] is None else seat["local_rank"]
        seen_alike[view] += 1
        indices.append(place % len(gpus))
        users[host, gpus[indices[-1]]].append(rank)
    sharing = {gpu: ranks for gpu, ranks in users.items() if len(ranks) > 1}
    for (host, gpu), ranks in sharing.items():
        if not all(seats[rank]["may_share"] for rank in ranks):
            used = sum(each == host for each, _ in users)
            raise ValueError(
                f"{host} has {ranks_on[host]} ranks but {used} GPU(s) for them, so ranks {ranks} would share the GPU "
                f"{gpu}; give each rank its own, or pass share_gpu=True to let ranks share a GPU, or device_type='cpu'"
            )
    return {"indices": indices, "shared": bool(sharing), "hosts": len(ranks_on)}
