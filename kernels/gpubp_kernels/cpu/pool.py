"""Handing a job's slices to helper threads that are still awake from the last one, or to the caller again.

Each helper has a mailbox, a cache line that holds EMPTY, ASLEEP, BUSY, or the address of a slice for it to run.
"""

from __future__ import annotations

from gpubp_kernels.cpu.machine import (
    acquire,
    call,
    call_with,
    exchange,
    job_at,
    plan_at,
    pool_at,
    read,
    release,
    replace,
    slice_at,
    write,
)
from gpubp_kernels.cpu.records import ASLEEP, BUSY, DONE, EMPTY, SLICE_BYTES
from gpubp_kernels.cpu.vector import LINE

_PATIENCE = 2000  # turns offered to other threads, about a millisecond, before a helper goes to sleep


def post(address: int) -> int:
    """Offer each helper its slice. Returns how many are asleep; the second word of each mailbox tells which."""
    pool, sleepers = pool_at(address), 0
    for helper in range(pool.helpers):
        mailbox = pool.mailboxes + helper * LINE
        asleep = exchange(mailbox, pool.slices + (helper + 1) * SLICE_BYTES) == ASLEEP
        write(mailbox + 8, asleep)
        sleepers += asleep
    return sleepers


def lead(address: int) -> int:
    """Run the job, alone if need be. Then withdraw the offers, and wait until no helper is left in its memory."""
    pool = pool_at(address)
    call_with(pool.run, pool.slices)
    for helper in range(pool.helpers):
        mailbox = pool.mailboxes + helper * LINE
        while replace(mailbox, pool.slices + (helper + 1) * SLICE_BYTES, EMPTY) == BUSY:
            call(pool.sleep, (0,))
    return 0


def serve(mailbox: int) -> int:
    """A helper's waking life. The third word of its mailbox is the address of its thread pool."""
    pool, idle = pool_at(read(mailbox + 16)), 0
    while idle < _PATIENCE or replace(mailbox, EMPTY, ASLEEP) != EMPTY:
        offer = acquire(mailbox)
        if offer != EMPTY and replace(mailbox, offer, BUSY) == offer:
            call_with(pool.run, offer)
            release(mailbox, EMPTY)
            idle = 0
        else:
            call(pool.sleep, (0,))
            idle += 1
    return 0


def run_again(thread: int) -> int:
    """Run a job of one step on one slice afresh. Returns whether it failed."""
    plan = plan_at(slice_at(thread).plan)
    job = job_at(plan.job)
    job.ticket, job.stop = read(thread + DONE), 1
    job.taken_rows = job.cancelled = job.taken = job.failed = 0
    call_with(plan.run, thread)
    return job.failed
