"""Sharded checkpoints that resume on any number of ranks, and export to Hugging Face's format."""

from tpembed.checkpoint._background import wait
from tpembed.checkpoint._export import export_hf
from tpembed.checkpoint._load import load
from tpembed.checkpoint._runs import latest
from tpembed.checkpoint._save import save

__all__ = ["export_hf", "latest", "load", "save", "wait"]
