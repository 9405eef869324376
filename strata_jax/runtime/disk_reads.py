"""What the engine's process sees of experts that any place reads from disk: how many, and whether one has failed."""

from collections.abc import Iterable

from pallas_kernels.desk import Desk
from strata_jax.errors import StrataError
from strata_jax.runtime.processes import Placed
from strata_jax.runtime.resources import Resources


class DiskReads:
    def __init__(self, resources: Iterable[Placed[Resources]]) -> None:
        addresses = [(each, each.ask(Resources.desk_address)) for each in resources]
        self._desks = [(each, Desk(address.open().data)) for each, address in addresses if address]
        self._taken = 0
        self.total = 0  # as of the last `take`
        self.failure: StrataError | None = None  # as of the last `check`. It is for good.

    def take(self) -> int:
        """How many there have been since the last call."""
        before, self._taken = self._taken, sum(desk.reads for _, desk in self._desks)
        new = (self._taken - before) % 2**32
        self.total += new
        return new

    def check(self) -> None:
        for resources, desk in self._desks:
            if desk.is_closed:
                self.failure = self.failure or resources.ask(Resources.disk_failure)
                raise StrataError(str(self.failure))
