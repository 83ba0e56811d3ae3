"""Sequence parallelism through a fused decoder, with its collectives hidden behind compute.

| File           | Holds                                                       |
| -------------- | ----------------------------------------------------------- |
| `_choice.py`   | Whether a call is split, and the ranks' vote on that        |
| `_parts.py`    | How the tokens are cut into parts, and a part into rows     |
| `_blocks.py`   | Attention and the MLP on one part                           |
| `_pipeline.py` | The order of the parts' work, from the embedding to the end |
"""
