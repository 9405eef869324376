"""The ways to run `decode_step`. A launch queues steps, each of which takes its inputs from one mailbox and posts its
output to another, so a launch can be sent before the host knows what its steps will be."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.profiler import TraceAnnotation

from pallas_kernels import mailbox
from pallas_kernels.mailbox import Port
from strata_jax.decoding.masks import MaskFormat
from strata_jax.decoding.sequences import row_counts
from strata_jax.decoding.state import DRAFTER, OWN_PROPOSER, DecodeState, Role, StepInputs, StepOutput
from strata_jax.decoding.step import NO_USER_CODE, StepConfig, UserCode, decode_step
from strata_jax.runtime.packing import Packing
from strata_jax.runtime.processes import Placed
from strata_jax.runtime.programs import Programs
from strata_jax.runtime.transfers import Transfers

HOST_LINK = Role("host link")  # its weights are the ports of the two mailboxes, and its state is their token
_PATIENCE_MS = 100  # for a step's inputs. Without them the step changes nothing, and the host sends it again.


@dataclass(frozen=True)
class StepFormat:
    """A step's configuration, and the layout of its messages."""

    config: StepConfig
    inputs: Packing[StepInputs]
    masks: MaskFormat
    output: Packing[StepOutput]


class Launched(NamedTuple):
    """What one launch takes and returns."""

    state: DecodeState
    token: Array  # ready once the launch has ended


def _receive(ports: tuple[Port, Port], token: Array, wanted: Array | bool, format: StepFormat) -> tuple[Array, Array]:
    inbox, _ = ports
    return mailbox.receive(inbox, token, wanted, size=format.inputs.size, milliseconds=_PATIENCE_MS)


def receive_inputs(ports: tuple[Port, Port], token: Array, *, format: StepFormat) -> tuple[StepInputs, Array]:
    words, token = _receive(ports, token, True, format)
    return format.inputs.unpack(words), token


def post_output(
    ports: tuple[Port, Port], token: Array, output: StepOutput, *, format: StepFormat
) -> tuple[None, Array]:
    _, outbox = ports
    return None, mailbox.post(outbox, token, format.output.pack(output))


class Staged:
    """Each part is a program on its role's device, in this process or in a worker. A launch is one step."""

    steps_per_launch = 1

    def __init__(self, roles: Mapping[Role, Placed[Any]], transfers: Transfers) -> None:
        self._roles, self._transfers = roles, transfers
        self.captured: dict[str, Array] | None = None  # by the last launch, whose successor writes over it

    def __call__[State](
        self, role: Role, part: Callable[..., Any], state: State, *inputs: Any, **options: Any
    ) -> tuple[Any, State]:
        owner = self._roles[role]
        inputs = self._transfers.move(inputs, owner.process, in_step=True)
        with TraceAnnotation("draft_chain" if role == DRAFTER else part.__name__):
            return owner.call(Programs.run, part, state, *inputs, **options)

    def launch(self, launched: Launched, format: StepFormat, user: UserCode) -> Launched:
        inputs, token = self(HOST_LINK, receive_inputs, launched.token, format=format)
        state, output = decode_step(launched.state, inputs, format.config, self, user)
        self.captured = output.captured
        _, token = self(HOST_LINK, post_output, token, output._replace(captured=None), format=format)
        return Launched(state, token)


class Timed(Staged):
    """Waits before and after the drafter's part, to measure it with its hand-off."""

    draft_seconds = 0.0  # of the last launch
    _measured = DRAFTER

    def launch(self, launched: Launched, format: StepFormat, user: UserCode) -> Launched:
        self._measured = DRAFTER if user.propose is None else OWN_PROPOSER
        return super().launch(launched, format, user)

    def __call__[State](
        self, role: Role, part: Callable[..., Any], state: State, *inputs: Any, **options: Any
    ) -> tuple[Any, State]:
        if role != self._measured:
            return super().__call__(role, part, state, *inputs, **options)
        self._transfers.wait(inputs)
        began = time.perf_counter()
        drafts, state = super().__call__(role, part, state, *inputs, **options)
        self._transfers.wait(drafts)
        self.draft_seconds = time.perf_counter() - began
        return drafts, state


def _keep_rounding[T](tree: T) -> T:
    """A barrier where a program of `Staged` would end, so that XLA fuses floats, and rounds them, as it does there."""
    leaves, structure = jax.tree.flatten(tree)
    floats = iter(lax.optimization_barrier([leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)]))
    fenced = [next(floats) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, fenced)


class _Loop(NamedTuple):
    steps: Array  # that have run
    inputs: Array  # of the next, packed
    launched: Launched


def decode_loop(
    weights: Mapping[Role, Any], launched: Launched, user: UserCode = NO_USER_CODE, *, format: StepFormat
) -> tuple[None, Launched]:
    """Steps until `Fused.steps_per_launch` have run, or the next has no inputs or no rows."""
    ports = weights[HOST_LINK]

    def in_line[State](
        role: Role, part: Callable[..., Any], state: State, *inputs: Any, **options: Any
    ) -> tuple[Any, State]:
        own = [] if weights[role] is None else [weights[role]]
        output, state = part(*own, state, *inputs, **options)
        return _keep_rounding(output), state

    def has_work(loop: _Loop) -> Array:
        return (row_counts(loop.launched.state.sequences, format.inputs.unpack(loop.inputs)) > 0).any()

    def step(loop: _Loop) -> _Loop:
        step_inputs = format.inputs.unpack(loop.inputs)
        state, output = decode_step(loop.launched.state, step_inputs, format.config, in_line, user)
        _, token = post_output(ports, loop.launched.token, output, format=format)
        inputs, token = _receive(ports, token, loop.steps + 1 < Fused.steps_per_launch, format)
        return _Loop(loop.steps + 1, inputs, Launched(state, token))

    inputs, token = _receive(ports, launched.token, True, format)
    return None, lax.while_loop(has_work, step, _Loop(jnp.int32(0), inputs, launched._replace(token=token))).launched


class Fused:
    """Where one device holds everything: many steps in one loop, in one CUDA graph.

    The host can need longer to send a step's hundreds of kernels than a fast card needs to run them. The loop shares
    that time among its steps.
    """

    steps_per_launch = 64

    def __init__(self, roles: Mapping[Role, Placed[Any]]) -> None:
        weights = {role: owner.target.weights for role, owner in roles.items()}
        self._programs = Programs(roles[HOST_LINK].target.device, weights)

    def lower(self, launched: Launched, format: StepFormat) -> jax.stages.Lowered:
        return self._programs.lower(decode_loop, launched, NO_USER_CODE, format=format)

    def launch(self, launched: Launched, format: StepFormat, user: UserCode) -> Launched:
        with TraceAnnotation("decode_loop"):
            return self._programs.run(decode_loop, launched, user, format=format)[1]
