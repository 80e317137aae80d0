"""The kernels that need an instruction of one processor family."""

from llvmlite import ir

from gpubp_kernels.cpu.vector import LONG, WORD, Value, Writer

FLUSHING = -1


def set_mode(k: Writer, *, mode: Value) -> Value:
    """Restore a floating-point `mode`, or for FLUSHING treat denormals as 0. Returns the mode before.

    Adam's moments for dead units decay into denormals, on which many processors are a hundred times slower.
    """
    if k.target.machine == "x86":
        cell = k.stack(4)
        k.intrinsic("x86.sse.stmxcsr", ir.VoidType(), k.pointer(cell))
        before = k.read(cell, WORD).to(LONG)
        k.store(cell, (mode == FLUSHING).where(before | 0x8040, mode).to(WORD))  # FTZ and DAZ
        k.intrinsic("x86.sse.ldmxcsr", ir.VoidType(), k.pointer(cell))
        return before
    if k.target.machine == "arm":
        before = k.intrinsic("aarch64.get.fpcr", LONG)
        k.intrinsic("aarch64.set.fpcr", ir.VoidType(), (mode == FLUSHING).where(before | 1 << 24, mode))  # FZ
        return before
    return k.constant(0)


def relax(k: Writer) -> None:
    """Tell the core that this thread is spinning."""
    if k.target.machine == "x86":
        k.intrinsic("x86.sse2.pause", ir.VoidType())
    elif k.target.machine == "arm":
        k.intrinsic("aarch64.isb", ir.VoidType(), k.constant(15, WORD))  # its `yield` takes no time at all
