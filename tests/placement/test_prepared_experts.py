"""The experts' prepared copy, on a disk that misbehaves."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from pallas_kernels.desk import ASKED, DESK_SHAPE, Desk, next_request
from pallas_kernels.weights import FORMATS, Matrix
from strata_jax import StrataError
from strata_jax.checkpoint import Tensor
from strata_jax.model.weights import InMemory, Pending
from strata_jax.placement import expert_reader, prepared_experts
from strata_jax.placement.expert_reader import ExpertReader
from strata_jax.placement.host_memory import anonymous_memory
from strata_jax.placement.prepared_experts import LayerSource, choose_folder, prepare
from strata_jax.placement.shared_array import SharedArray
from tests.engine.support import eventually

EXPERTS, WORDS, RECORD = 3, 2100, 3 * 4096
VALUES = np.random.default_rng(0).integers(2**32, size=(EXPERTS, WORDS), dtype=np.uint32)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pack").write_bytes(VALUES.tobytes())
    return tmp_path / "copy"


def opened(folder, pieces=((0, VALUES[:2]), (1, VALUES[1:]))):
    tensor = Tensor.from_file(folder.with_name("pack"), 0, VALUES.shape, "F32")
    source = LayerSource(7, Pending(VALUES.shape, np.uint32, (tensor,)), {"experts": tensor})
    return prepare(folder, [source], lambda missing: [pieces] * len(missing))[7]


def read_all(layer):
    memory = anonymous_memory(EXPERTS * RECORD).reshape(EXPERTS, RECORD)
    for expert in range(EXPERTS):
        layer.read(expert, memory[expert].data)
    return memory.view(np.uint32)[:, :WORDS]


@pytest.mark.parametrize("disk", ["as it is", "short reads", "no direct reads"])
def test_each_expert_comes_back_whole(folder, disk, monkeypatch):
    def preadv(descriptor, buffers, offset, real=os.preadv):
        if disk == "no direct reads" and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return min(real(descriptor, buffers, offset), 5000 if disk == "short reads" else RECORD)

    monkeypatch.setattr(os, "preadv", preadv)
    opened(folder)
    np.testing.assert_array_equal(read_all(opened(folder, pieces=None)), VALUES)  # the second time nothing is made


class Host:
    """The readers of one layer, and what a program does to ask them."""

    def __init__(self, layer, slots=9, spins=False):
        self.arena = anonymous_memory(slots * RECORD).view(np.uint32).reshape(slots, -1)
        self.shared, landing = SharedArray(DESK_SHAPE), SharedArray((slots, RECORD // 4))
        self.desk, self.landing = Desk(self.shared.memory), landing.memory.view(np.uint32)
        self.reader = ExpertReader(self.arena, self.shared, landing, busy_poll_seconds=0 if spins else 1e-4)
        self.reader.add_layers({7: layer})
        self.processes, self.close = self.reader._step_readers.processes, self.reader.close

    def ask(self, experts, *, of_step):
        """Their words. The arena's slots are given out from its end."""
        memory, slots = self.shared.memory, len(self.arena) - 1 - np.arange(len(experts))
        listed = [(7, expert, slot * RECORD // 128) for expert, slot in zip(experts, slots, strict=True)]
        memory[1 : 2 + len(experts), :3] = [*listed, (7, -1, -1)]
        memory[0, ASKED] = next_request(memory[0, ASKED], of_step=of_step)
        eventually(lambda: self.desk.waiting is None or self.desk.is_closed)
        return (self.landing[: len(experts)] if of_step else self.arena[slots])[:, :WORDS]


@pytest.mark.parametrize("spins", [False, True])
def test_steps_and_prompts_get_any_number_of_experts_in_any_order(folder, spins):
    rng, reads = np.random.default_rng(0), 0
    with contextlib.closing(Host(opened(folder), spins=spins)) as host:
        for count, of_step in zip(rng.integers(1, 10, size=30), rng.random(30) < 0.5, strict=True):
            experts, reads = rng.integers(EXPERTS, size=count), reads + count
            np.testing.assert_array_equal(host.ask(experts, of_step=bool(of_step)), VALUES[experts])
        assert host.desk.reads == reads
    assert all(process.returncode is not None for process in host.processes)


@pytest.mark.parametrize("fault", ["damage", "error", "stall", "death"])
def test_a_step_whose_read_fails_gets_no_answer_and_the_cause_is_kept(folder, fault, monkeypatch):
    layer = opened(folder)
    if fault == "error":
        os.dup2(unreadable := os.open(folder, os.O_RDONLY), layer.descriptor)
        os.close(unreadable)
    with contextlib.closing(Host(layer)) as host:
        if fault == "damage":
            layer.path.write_bytes(flip(layer.path.read_bytes(), 2 * RECORD + 5000))
        elif fault == "stall":
            monkeypatch.setattr(expert_reader, "STALL_SECONDS", 0.2)
            host.processes[1].send_signal(signal.SIGSTOP)
        elif fault == "death":
            host.processes[1].kill()
        host.ask([2], of_step=True)
        assert host.desk.is_closed and host.desk.waiting and not host.desk.reads
        causes = {
            "damage": f"{layer.path} is damaged",
            "error": f"cannot read {layer.path}: Is a directory",
            "stall": f"a read of {layer.path} has not ended",
            "death": "a process that reads experts has ended with status -9",
        }
        assert str(host.reader.failure).startswith(causes[fault])


def test_the_steps_readers_import_little_and_end_with_an_engine_that_is_killed():
    script = """
import os, sys
from pallas_kernels.desk import DESK_SHAPE
from strata_jax.memory_file import memory_file
from strata_jax.placement.step_readers import Job, StepReaders
os.ftruncate(memory := memory_file(), 16 * DESK_SHAPE[0])
StepReaders(Job(memory, memory, 4096, {}, False, os.getpid()))
print({"jax", "numpy"} & sys.modules.keys(), flush=True)
os.kill(os.getpid(), 9)
"""
    # The readers inherit its output, which so ends only with the last of them.
    assert subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, timeout=60).stdout == b"set()\n"


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: flip(data, 0),
        lambda data: flip(data, RECORD + 4 * WORDS - 1),
        lambda data: data[RECORD : 2 * RECORD] + data[:RECORD] + data[2 * RECORD :],
        lambda data: bytes(len(data)),
        lambda data: data[: 2 * RECORD + 100],
    ],
    ids=["the first bit", "a last bit", "two records exchanged", "zeros", "cut off"],
)
def test_damage_while_it_is_open_is_an_error_and_the_next_load_mends_it(folder, damage):
    layer = opened(folder)
    layer.path.write_bytes(damage(layer.path.read_bytes()))
    with pytest.raises(StrataError, match=f"{layer.path} (is damaged|was cut off), and has been removed"):
        read_all(layer)
    np.testing.assert_array_equal(read_all(opened(folder)), VALUES)


def test_a_file_that_is_cut_off_or_half_written_is_made_again_and_others_stay(folder):
    path = opened(folder).path
    path.write_bytes(path.read_bytes()[:-1])
    (folder / f".{path.stem}.0123abcd.experts").touch()
    (folder / "notes.txt").touch()
    np.testing.assert_array_equal(read_all(opened(folder)), VALUES)
    assert set(os.listdir(folder)) == {path.name, "notes.txt"}


def test_removing_the_folder_does_not_disturb_a_running_engine(folder):
    layer = opened(folder)
    shutil.rmtree(folder)
    np.testing.assert_array_equal(read_all(layer), VALUES)


def test_a_full_disk_is_named_and_leaves_no_file(folder, monkeypatch):
    def filling():
        yield 0, VALUES[:1]
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(StrataError, match=f"{folder}/layer-7-.*No space left"):
        opened(folder, filling())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1024))
    with pytest.raises(StrataError, match=rf"36\.09 KiB more in {folder}, where 1\.00 KiB are free.*--expert-dir"):
        opened(folder)
    assert not os.listdir(folder)


def test_edited_experts_are_prepared_in_a_file_with_no_name(folder):
    layers = prepare(folder, [LayerSource(0, InMemory.of(VALUES), {})], lambda _: [[(0, VALUES)]])
    np.testing.assert_array_equal(read_all(layers[0]), VALUES)
    assert not os.listdir(folder)


@pytest.mark.parametrize(
    ("pack", "given", "wanted"),
    [("packs", None, "packs"), ("packs", "fast", "fast"), ("hub/models--a--b/snapshots/1", None, "cache/strata-jax")],
)
def test_the_folder(tmp_path, monkeypatch, pack, given, wanted):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / pack).mkdir(parents=True)
    (tmp_path / pack / "m.gguf").touch()
    tensors = {"token_embd": Tensor.from_file(tmp_path / pack / "m.gguf", 0, (0, 1), "F32")}
    chosen = choose_folder(SimpleNamespace(name="m", tensors=tensors), given and tmp_path / given)
    assert chosen == tmp_path / wanted / "m.experts"


def test_a_change_in_the_layout_of_tiles_comes_with_a_new_version():
    """Otherwise an old copy would pass its checksums and give wrong tokens. For a new type, only renew the hash."""
    digest = hashlib.sha256()
    for name, kind in sorted(FORMATS.items()):
        raw = hashlib.shake_128(name.encode()).digest(16 * 256 // kind.block * kind.block_bytes)
        digest.update(jax.device_get(Matrix.from_blocks(np.frombuffer(raw, np.uint8).reshape(16, -1), name).data))
    assert (prepared_experts.VERSION, digest.hexdigest()[:16]) == (2, "7297963cfd3168bf")
