"""A correction to Triton's interpreter, in which the kernels run where there is no GPU."""

import os
from importlib.util import find_spec


def type_comparisons_as_booleans():
    """The interpreter gives a comparison its operands' type, so 3.9 refuses a mask that broadcasts a scalar one."""
    if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    binary_op = InterpreterBuilder.binary_op

    def corrected(builder, lhs, rhs, op):
        result = binary_op(builder, lhs, rhs, op)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    InterpreterBuilder.binary_op = corrected
