"""Hand-offs: the one way in which arrays get from one place to another."""

import collections
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from jax.profiler import TraceAnnotation

from pallas_kernels import mailbox
from pallas_kernels.mailbox import Port
from strata_jax.errors import StrataError
from strata_jax.runtime.disk_reads import DiskReads
from strata_jax.runtime.packing import Packing
from strata_jax.runtime.processes import Placed, Process, ThisProcess, fetch, wait_for
from strata_jax.runtime.programs import Programs
from strata_jax.runtime.resources import Resources
from strata_jax.runtime.shared_mailbox import SharedMailbox
from strata_jax.runtime.worker import Remote

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60  # a dead or frozen worker is found much sooner; this is for a card that has stopped
_PATTERN_WORDS = 1 << 20


def pack(_: None, arrays: list[Array], *, packing: Packing[list[Array]]) -> tuple[Array, None]:
    return packing.pack(arrays), None


def unpack(_: None, words: Array, *, packing: Packing[list[Array]]) -> tuple[list[Array], None]:
    return packing.unpack(words), None


def post_arrays(
    ports: tuple[Port], token: Array, arrays: list[Array], *, packing: Packing[list[Array]]
) -> tuple[None, Array]:
    return None, mailbox.post(ports[0], token, packing.pack(arrays))


def receive_arrays(ports: tuple[Port], token: Array, *, packing: Packing[list[Array]]) -> tuple[list[Array], Array]:
    words, token = mailbox.receive(ports[0], token, True, size=packing.size, milliseconds=1000 * _PATIENCE_SECONDS)
    return packing.unpack(words), token


class _DirectRoute:
    """`jax.device_put` of one array. It lands at a new address each time, so it is unpacked to fixed ones."""

    def __init__(self, source: Resources, target: Resources, packing: Packing[list[Array]]) -> None:
        self._source, self._target, self._packing = Programs(source.device), Programs(target.device), packing

    def move(self, arrays: list[Array]) -> list[Array]:
        words, _ = self._source.run(pack, None, arrays, packing=self._packing)
        arrived = jax.device_put(words, self._target.device)
        return self._target.run(unpack, None, arrived, packing=self._packing)[0]


@dataclass
class _End:
    programs: Placed[Programs]
    token: Array


class _MailboxRoute:
    """One device's program writes to shared host memory, and the other's waits there. The host waits for neither.

    One message at a time is room enough, as a step's next hand-off on a route depends on this one.
    """

    def __init__(self, source: Placed[Resources], target: Placed[Resources], packing: Packing[list[Array]]) -> None:
        self.mailbox, self._packing, self._resources = SharedMailbox(1, packing.size), packing, (source, target)
        self._source, self._target = (
            _End(each.make(Resources.open_ports, [self.mailbox.address]), each.call(Resources.new_token))
            for each in self._resources
        )
        self.description = f"from {source.process.capability.name} to {target.process.capability.name}"

    def move(self, arrays: list[Array]) -> list[Array]:
        source, target, packing = self._source, self._target, self._packing
        _, source.token = source.programs.call(Programs.run, post_arrays, source.token, arrays, packing=packing)
        arrived, target.token = target.programs.call(Programs.run, receive_arrays, target.token, packing=packing)
        return arrived


def _arrives_intact(source: Resources, target: Resources) -> bool:
    """Between two cards XLA copies peer to peer, which on some boards with an IOMMU gives zeros and no error."""
    pattern = np.random.default_rng(0).integers(1, 2**31, _PATTERN_WORDS, np.int32)
    return np.array_equal(target.put(source.put(pattern)), pattern)


class Transfers:
    def __init__(self, resources: Sequence[Placed[Resources]]) -> None:
        self._resources = {each.process: each for each in resources}
        self.disk_reads = DiskReads(resources)
        local = [each for each in resources if isinstance(each.process, ThisProcess)]
        self._by_device = {each.target.device: each.process for each in local}
        self._direct: set[tuple[Process, Process]] = set()
        self._routes: dict[tuple[Process, Process, Packing[list[Array]]], _DirectRoute | _MailboxRoute] = {}
        for source, target in itertools.permutations(local, 2):
            if source.process.capability.platform != target.process.capability.platform:
                continue
            if _arrives_intact(source.target, target.target):
                self._direct.add((source.process, target.process))
            else:
                names = source.process.capability.name, target.process.capability.name
                logger.warning("a test copy from %s to %s arrived damaged; hand-offs go through host memory", *names)

    def _process_of(self, leaf: object) -> Process | None:
        if isinstance(leaf, Remote):
            return leaf.process
        return self._by_device[leaf.device] if isinstance(leaf, jax.Array) else None

    def _by_process(self, leaves: Sequence[object]) -> dict[Process, list[int]]:
        numbers = collections.defaultdict(list)
        for number, leaf in enumerate(leaves):
            if process := self._process_of(leaf):
                numbers[process].append(number)
        return numbers

    def _queue(self, arrays: list[Array], source: Process, target: Process) -> list[Array]:
        key = source, target, Packing.of(arrays)
        if key not in self._routes:
            one, other = self._resources[source], self._resources[target]
            direct = (source, target) in self._direct
            self._routes[key] = (
                _DirectRoute(one.target, other.target, key[2]) if direct else _MailboxRoute(one, other, key[2])
            )
        return self._routes[key].move(arrays)

    def _carry(self, arrays: list[Array], source: Process, target: Process) -> list[Array]:
        if (source, target) not in self._direct:
            arrays = source.ask(fetch, arrays)
        return self._resources[target].call(Resources.put, arrays)

    def move[T](self, tree: T, target: Process, *, in_step: bool) -> T:
        """The tree with all its device arrays at `target`.

        `in_step`, the move is queued, and its result lasts until the next of that shape. A chunk's arrays are too large
        for that, and may take a compilation to come, so the host waits for them.
        """
        if len(self._resources) == 1:
            return tree
        leaves, structure = jax.tree.flatten(tree)
        for source, numbers in self._by_process(leaves).items():
            if source is not target:
                with TraceAnnotation("hand_off"):
                    moved = (self._queue if in_step else self._carry)([leaves[i] for i in numbers], source, target)
                for number, array in zip(numbers, moved, strict=True):
                    leaves[number] = array
        return jax.tree.unflatten(structure, leaves)

    def fetch[T](self, tree: T) -> T:
        """The tree in NumPy."""
        leaves, structure = jax.tree.flatten(tree)
        for process, numbers in self._by_process(leaves).items():
            for number, array in zip(numbers, process.ask(fetch, [leaves[i] for i in numbers]), strict=True):
                leaves[number] = array
        self.check()
        return jax.tree.unflatten(structure, leaves)

    def wait(self, tree: object) -> None:
        leaves = jax.tree.leaves(tree)
        for process, numbers in self._by_process(leaves).items():
            process.ask(wait_for, [leaves[i] for i in numbers])

    def _mailbox_routes(self) -> list[_MailboxRoute]:
        return [route for route in list(self._routes.values()) if isinstance(route, _MailboxRoute)]

    def check(self) -> None:
        """Raise if a program may have gone on without its input. Nothing that it made may then be used."""
        for process in self._resources:
            process.check()
        self.disk_reads.check()
        for route in self._mailbox_routes():
            if route.mailbox.expired:
                raise StrataError(f"a hand-off {route.description} did not come within {_PATIENCE_SECONDS} s")

    def abort(self) -> None:
        """From any thread: end every wait for a hand-off."""
        for route in self._mailbox_routes():
            route.mailbox.close()

    def reset(self) -> None:
        """After an error. The routes are made anew, as a program may still hold the old ones."""
        self.abort()
        self._routes.clear()
