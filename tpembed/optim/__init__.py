"""Optimizers that update only the rows that a table's sparse gradient lists."""

from tpembed.optim._rules import RowwiseAdagrad, SparseAdam, SparseSGD

__all__ = ["RowwiseAdagrad", "SparseAdam", "SparseSGD"]

# A pickle names a class by this, and must go on loading when a private file moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
