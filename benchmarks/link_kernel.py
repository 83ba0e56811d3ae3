"""The kernel that stands for a collective on the modelled link."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from tpembed_kernels.runtime.launcher import Launcher


@triton.jit(do_not_specialize=["ns", "reads", "writes"])
def modelled_collective(source, target, ns: tl.int64, reads: tl.int64, writes: tl.int64, words, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    end = globaltimer() + ns
    source, target = source.to(tl.pointer_type(tl.int32)), target.to(tl.pointer_type(tl.int32))
    for start in range(tl.program_id(0) * BLOCK, words, tl.num_programs(0) * BLOCK):
        places = start + tl.arange(0, BLOCK)
        inside = places < words
        # Last to first, so that the first piece stays.
        for back in range(reads):
            values = tl.load(source + (reads - 1 - back) * words + places, inside)
            for piece in range(writes):
                tl.store(target + piece * words + places, values, inside)
    while globaltimer() < end:
        pass


CARRY = Launcher(modelled_collective, BLOCK=16384, num_warps=16)
