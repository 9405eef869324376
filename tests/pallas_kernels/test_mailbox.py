"""A program's ends of a mailbox against the host's: the kernels' bodies, and the ports that this machine runs."""

import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import mailbox, simt
from pallas_kernels.mailbox import Mailbox, Port, mailbox_shape
from strata_jax.placement.host_memory import HostMemory
from strata_jax.runtime.shared_mailbox import SharedMailbox
from tests.pallas_kernels.support import KERNEL

DEPTH, SIZE = 2, 8200  # more words than a block moves at once
TOKEN = np.zeros(1, np.int32)


def message(seed, size=SIZE):
    return np.random.default_rng(seed).integers(1, 2**31, size, np.int32)


def interpreted(box, body, inputs, **more):
    """The interpreter works on copies, so the memory goes in as state and is written back."""
    state = {"box": box.memory, "token": TOKEN}
    launched = simt.launch(body, "test", "interpret", blocks=1, threads=512, inputs=inputs, state=state, **more)
    box.memory[:] = launched.box
    return launched


@pytest.fixture(params=["kernel bodies", "port"])
def ends(request):
    """The mailbox, and a program's `post(words)` and `receive(wanted=True, milliseconds=20)`."""
    if request.param == "kernel bodies":
        box = Mailbox(np.zeros(mailbox_shape(DEPTH, SIZE), np.int32))

        def receive(wanted=True, milliseconds=20):
            body = functools.partial(mailbox.receive_kernel, milliseconds=milliseconds)
            outputs = {"words": jax.ShapeDtypeStruct((SIZE,), jnp.int32)}
            shared = {"found": jax.ShapeDtypeStruct((1,), jnp.int32)}
            inputs = {"wanted": np.int32([wanted])}
            return np.asarray(interpreted(box, body, inputs, outputs=outputs, shared=shared).words)

        yield box, lambda words: interpreted(box, mailbox.post_kernel, {"words": words}), receive
        return
    box, host, on_gpu = SharedMailbox(DEPTH, SIZE), HostMemory(), KERNEL == "cuda"
    port = Port(host.expose(box.memory, jax.devices()[0]) if on_gpu else jnp.int32(box.number), kernels=on_gpu)
    take = jax.jit(mailbox.receive, static_argnames=("size", "milliseconds"))

    def receive(wanted=True, milliseconds=20):
        return np.asarray(take(port, TOKEN, wanted, size=SIZE, milliseconds=milliseconds)[0])

    yield box, lambda words: jax.jit(mailbox.post)(port, TOKEN, words).block_until_ready(), receive
    host.close()


def test_messages_go_both_ways_in_order_and_round_the_ring(ends):
    box, post, receive = ends
    for first in (0, 2):
        post(message(first))
        post(message(first + 1))
        np.testing.assert_array_equal([box.take(), box.take()], [message(first), message(first + 1)])
        assert box.take() is None
    for first in (4, 6):
        box.post(message(first))
        box.post(message(first + 1))
        np.testing.assert_array_equal([receive(), receive()], [message(first), message(first + 1)])
    assert not box.expired


def test_a_short_message_shows_nothing_of_the_one_that_it_overwrote(ends):
    box, _, receive = ends
    for words in (message(0), message(1), message(2, 8)):
        box.post(words)
        np.testing.assert_array_equal(receive(), np.pad(words, (0, SIZE - len(words))))


def test_a_wait_that_runs_out_gives_zeros_and_says_so(ends):
    box, _, receive = ends
    assert not receive().any()
    assert box.expired
    box.post(message(0))
    np.testing.assert_array_equal(receive(), message(0))


def test_nothing_is_taken_unless_wanted_or_once_closed(ends):
    box, _, receive = ends
    box.post(message(0))
    assert not receive(wanted=False).any()
    box.close()
    assert not receive(milliseconds=10**6).any()
    assert not box.expired
    np.testing.assert_array_equal(box.take(), message(0))


@pytest.mark.parametrize("ends", ["port"], indirect=True)
def test_a_running_program_waits_for_the_host(ends):
    box, _, receive = ends
    receive(wanted=False, milliseconds=60_000)  # compiles
    threading.Timer(0.2, box.post, [message(0)]).start()
    np.testing.assert_array_equal(receive(milliseconds=60_000), message(0))
