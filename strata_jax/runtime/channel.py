"""Pickled messages between a process and its worker."""

import pickle
import socket
from typing import Any, BinaryIO

from strata_jax.memory_file import memory_file


def socket_pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def write(connection: socket.socket, *parts: Any) -> None:
    """The parts go into shared memory and only its descriptor through the socket, so no size makes the sender wait."""
    with open(memory_file(), "w+b") as file:
        for part in parts:
            pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
        file.seek(0)
        socket.send_fds(connection, [b"."], [file.fileno()])


def read(connection: socket.socket) -> BinaryIO:
    """The next message, from which to unpickle its parts. Raises `EOFError` once the other process has ended."""
    try:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    except ConnectionError as error:
        raise EOFError from error
    if not descriptors:
        raise EOFError
    return open(descriptors[0], "rb")
