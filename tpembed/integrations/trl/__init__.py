"""TRL's trainers for sharded models. They take TRL's arguments, and never gather the head or its logits.

Batch sizes are those of a data-parallel replica. Call the trainers' methods on every rank.
"""

import trl
from trl import DistillationConfig, DPOConfig, KTOConfig, SFTConfig

from tpembed.integrations.transformers import Trainer
from tpembed.integrations.trl import _private
from tpembed.integrations.trl._settings import GRPOConfig, RLOOConfig

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "SFTConfig",
    "SFTTrainer",
]


# TRL's class stands between tpembed's overrides and tpembed's `Trainer`, which it then takes for the stock one.
class SFTTrainer(_private.Supervised, trl.SFTTrainer, Trainer):
    """`trl.SFTTrainer` on a sharded model."""


class DPOTrainer(_private.Paired, trl.DPOTrainer, Trainer):
    """`trl.DPOTrainer` on a sharded model."""


class KTOTrainer(_private.Preference, trl.KTOTrainer, Trainer):
    """`trl.KTOTrainer` on a sharded model."""


class GRPOTrainer(_private.Rewarded, trl.GRPOTrainer, Trainer):
    """`trl.GRPOTrainer` on a sharded model."""


class RLOOTrainer(_private.Rewarded, trl.RLOOTrainer, Trainer):
    """`trl.RLOOTrainer` on a sharded model."""


class DistillationTrainer(_private.Distilling, trl.DistillationTrainer, Trainer):
    """`trl.DistillationTrainer` on a sharded student and sharded teachers."""
