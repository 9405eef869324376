"""Processes that read from disk the experts that a decode step waits for.

A step asks for about one expert at a time, so what counts is the time to the answer. Threads would have to be woken,
and to wait for the interpreter's lock. Here each process watches the desk by itself, and reads one part of each record.
They cannot see the arena, so the records go to a small *landing*, from which the device takes them.

They import this module, so it needs neither JAX nor NumPy.
"""

import contextlib
import mmap
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from pallas_kernels.desk import SHARES, Desk, is_of_step
from strata_jax.errors import StrataError
from strata_jax.placement.prepared_layer import PARTS, PreparedLayer

assert SHARES == PARTS

_BUSY_FOR_SECONDS = 0.5  # after a request
_IDLE_POLL_SECONDS = 5e-3
_ENDING_SECONDS = 1  # a process that waits for a stalled disk may not end at all
_MAIN = "from strata_jax.placement.step_readers import main; main()"


class Job(NamedTuple):
    desk: int  # this and the next are descriptors of memory
    landing: int
    landing_slot_bytes: int
    layers: Mapping[int, PreparedLayer]
    busy_poll_seconds: float  # between two looks at the desk, soon after a request. With 0 it spins, and takes a core.
    parent: int


def _serve(job: Job, share: int) -> None:
    desk, landing = Desk(mmap.mmap(job.desk, 0)), memoryview(mmap.mmap(job.landing, 0))
    busy_until = 0.0
    while not desk.is_closed and os.getppid() == job.parent:
        number = desk.waiting
        if number is not None and is_of_step(number):
            if not desk.has_finished(number, [share]):
                reads = desk.listed()
                for slot, read in enumerate(reads):
                    memory = landing[slot * job.landing_slot_bytes :]
                    job.layers[read.layer].read(read.expert, memory, range(share, share + 1))
                desk.finish(number, share)
                busy_until = time.monotonic() + _BUSY_FOR_SECONDS
            if share == 0 and desk.has_finished(number):
                desk.answer(number, len(reads))
        if time.monotonic() > busy_until:
            time.sleep(_IDLE_POLL_SECONDS)
        elif job.busy_poll_seconds:
            time.sleep(job.busy_poll_seconds)
        else:
            os.sched_yield()


def main() -> None:
    try:
        _serve(pickle.load(sys.stdin.buffer), share=int(sys.argv[1]))
    except StrataError as error:
        sys.exit(str(error))


class StepReaders:
    """A process that cannot read ends, and leaves the request without an answer."""

    def __init__(self, job: Job) -> None:
        self.processes = [self._start(job, share) for share in range(SHARES)]
        for process in self.processes:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError), process.stdin:  # `check` says why it has ended
                process.stdin.write(pickle.dumps(job))

    @staticmethod
    def _start(job: Job, share: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _MAIN, str(share)],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[job.desk, job.landing, *(layer.descriptor for layer in job.layers.values())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is meant for a reply, not for them
        )

    def check(self) -> None:
        for process in self.processes:
            if process.poll() is not None:
                assert process.stderr is not None
                said = os.fsdecode(process.stderr.read()).strip()
                ended = f"a process that reads experts has ended with status {process.returncode}; load the model again"
                raise StrataError(said or ended)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            assert process.stderr is not None
            process.stderr.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_ENDING_SECONDS)
