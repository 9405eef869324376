import dataclasses
import math
import os
import shutil

import gguf
import numpy as np
import pytest

from experiments.split_mtp_batch_parity import compare_passes
from strata_jax import Engine, Result, StrataError
from strata_jax.cli.main import main
from strata_jax.placement.devices import Capability
from strata_jax.runners.hetero_test import check_placements
from strata_jax.runners.parity.matrix import Rig, Skipped, build_matrix, select
from strata_jax.runners.parity.runs import Runs, Variant, Worker, Workload, stream_hash, verdict
from tests.experiments.models import moe_model

REQUEST = {"prompt_tokens": 40, "max_new": 12, "temperature": 2.0, "seed": 7, "repeats": 2, "fresh_processes": False}
CPUS = [Capability("cpu", index, "CPU", None, 1, 1, False) for index in range(3)]


def gpu(index, kind="RTX 4090"):
    return Capability("gpu", index, kind, "8.9", 1, 1, True)


def matrix_on(devices, sizes=("min", "50%"), **model):
    rig = dataclasses.replace(Rig("model", devices, layers=48, has_head=True, slots=1000, least_slots=80), **model)
    return {each.name: each for each in build_matrix(rig, sizes)}


def skipped(matrix):
    return {name for name, each in matrix.items() if isinstance(each, Skipped)}


def test_three_devices_run_the_whole_matrix():
    matrix = matrix_on(CPUS, sizes=("min", "90", "50%"))
    assert not skipped(matrix) and {*(f"V{number}" for number in range(8)), "V1f", "plain"} < set(matrix)
    assert matrix["V2"].load == {"main_device": "cpu:1", "draft_device": "cpu:0", "draft_chain_batch": False}
    assert matrix["split-3"].load == {"layer_split": "16,32", "split_device": "cpu:1,cpu:2"}
    slots = [matrix[name].load["expert_cache"] for name in ("cache-min", "cache-90", "cache-50%", "V1f")]
    assert slots == [80, 90, 500, 1000]


def test_one_gpu_splits_on_itself_and_drafts_on_the_cpu():
    matrix = matrix_on([gpu(0), CPUS[0]])
    assert skipped(matrix) == {"V2", "V6", "split-2", "split-3", "worker-auto-roles"}
    assert matrix["V4"].load == {"main_device": "gpu:0", "draft_device": "cpu:0"}
    assert matrix["split-same"].load["split_device"] == matrix["split-cache"].load["split_device"] == "gpu:0"


def test_another_kind_of_main_card_has_its_own_baseline():
    assert matrix_on([gpu(0), gpu(1), CPUS[0]])["V2"].baseline == "plain"
    chosen = select(list(matrix_on([gpu(0), gpu(1, "RTX 3060"), CPUS[0]]).values()), ["V2"])
    assert [(each.name, each.load["main_device"]) for each in chosen] == [("plain-second", "gpu:1"), ("V2", "gpu:1")]


def test_a_dense_model_without_a_head_on_one_device():
    matrix = matrix_on(CPUS[:1], has_head=False, slots=0, least_slots=0)
    assert set(matrix) - skipped(matrix) == {"plain", "V0", "split-same", "worker-split"}


@pytest.mark.parametrize(
    ("sizes", "names", "message"),
    [
        (["79"], [], "at least 80"),
        (["half"], [], "not 'half'"),
        ([], ["V9"], "there is no V9"),
        ([], ["split-3"], "needs 3 cpu devices"),
    ],
)
def test_a_matrix_that_cannot_run_is_refused(sizes, names, message):
    with pytest.raises(StrataError, match=message):
        select(list(matrix_on(CPUS[:2], sizes).values()), names)


def runs_of(*streams):
    return Runs(Variant("plain", {}), [Result(tokens=tokens, logprobs=logprobs) for tokens, logprobs in streams])


GOOD = ([1, 2, 3], [-1.0, -2.0, -3.0])
ONE_BIT_OFF = ([1, 2, 3], [-1.0, float(np.nextafter(np.float32(-2), np.float32(0))), -3.0])


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (ONE_BIT_OFF, "log-probability of token 1"),
        (([1, 2, 4], GOOD[1]), "token 2 is 4, not 3"),
        (([1, 2], GOOD[1][:2]), "2 tokens, not 3"),
    ],
)
def test_a_later_repeat_that_differs_fails(stream, cause):
    runs = runs_of(GOOD, stream)
    assert verdict(runs_of(GOOD, GOOD), runs) == "PASS"
    assert verdict(runs, runs).startswith("FAIL: run 2") and cause in verdict(runs, runs)
    assert len(set(map(stream_hash, runs.streams))) == 2


@pytest.mark.parametrize(
    ("stream", "cause"),
    [(([5, 5, 5], GOOD[1]), "constant"), ((GOOD[0], [-1.0] * 3), "constant"), (([1, 2], [-1, math.nan]), "not finite")],
)
def test_a_meaningless_stream_fails_even_against_itself(stream, cause):
    assert cause in verdict(runs_of(stream), runs_of(stream))


@pytest.mark.slow
def test_a_planted_difference_and_a_crash_fail_while_the_rest_pass(
    moe, tiny_model, shape, tmp_path, report, one_process, monkeypatch
):
    def faulty_load(model, **options):
        if "layer_split" in options:
            raise RuntimeError("the card fell off the bus")
        return Engine(moe_model(tiny_model, seed=1) if "expert_cache" in options else model, **options)

    def check(*variants):
        return check_placements(moe, shape, tmp_path, cache_sizes=["min"], variants=variants, **REQUEST)

    assert check("V7", "cache-min")
    good = report()
    assert good["plain"][0] == good["V7"][0] == good["cache-min"][0]
    assert int(good["V7"][3].split("/")[0]) > 0 and good["cache-min"][1] == "16" and int(good["cache-min"][2]) > 16
    monkeypatch.setattr(Engine, "load", faulty_load)
    assert not check("cache-min")
    assert report()["cache-min"][-1].startswith("FAIL: run 1 differs from plain")
    assert not check("split-same")
    assert report()["split-same"][-1] == "CRASH: RuntimeError: the card fell off the bus"
    assert report()["plain"][-1] == "PASS" and "Traceback" in (tmp_path / "logs" / "split-same.log").read_text()


class Exit:
    """Ends the process that receives it, as a driver fault would."""

    def __reduce__(self):
        return os._exit, (139,)


def test_a_process_that_dies_is_reported_and_replaced(tmp_path):
    workload = Workload("model", {}, 8, 8, 0.0, 0, 1)
    with Worker(fresh=False) as worker:
        dead = worker.run(workload, Variant("V1", {"fault": Exit()}), tmp_path)
        assert verdict(dead, runs_of(GOOD)) == "CRASH: its process died"
        assert verdict(runs_of(GOOD), dead) == "FAIL: V1 left no stream to compare with"
        assert worker.call(os.getpid) != os.getpid()


def test_the_command_exits_with_1_on_a_model_that_gives_no_stream(moe, tmp_path, report, one_process):
    damaged = shutil.copy(moe, tmp_path / "damaged.gguf")
    next(each for each in gguf.GGUFReader(damaged, "r+").tensors if each.name == "output_norm.weight").data[:] = np.nan
    words = "--variants plain --max-context 240 --prefill 32 --prompt-tokens 8 --nofresh-processes --cpu-devices 3"
    assert main(["placement-test", *words.split(), f"--model={damaged}", f"--out={tmp_path}"]) == 1
    assert report()["plain"][-1].startswith("CRASH: the model's logits are not finite")


@pytest.mark.slow
def test_both_draft_passes_run_and_give_one_stream(moe, shape, tmp_path, report, one_process):
    assert compare_passes(moe, shape | {"layer_split": 2, "split_device": 0}, tmp_path, **REQUEST)
    arms = [report()[name] for name in ("batched", "by-window", "batched-again")]
    assert [arm[0].split(",")[0] for arm in arms] == ["batched", "window by window", "batched"]
    assert len({arm[1] for arm in arms}) == 1 and "STRATA_SPLIT_MTP_BATCH" not in os.environ
