"""What every kernel needs.

With `PDL`, a kernel starts while the one ahead of it still runs. Until `wait` it may read weights
and the step's tables, and nothing that a kernel writes. Every block must pass `wait`, even one
with no work, or the next kernel would not wait for those ahead of this one.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start bringing the 128-byte lines at `pointers` into L2."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [pointers.to(tl.int64)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def table(Header: tl.tensor) -> tl.tensor:
    """The start of one of the step's tables. Its header holds its length, then its distance."""
    return Header + tl.load(Header + 1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))
