import pytest

from strata_jax import StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.options import LoadOptions
from strata_jax.placement.arithmetic import choose_arithmetic
from strata_jax.placement.devices import peer_access, start_runtime, survey
from strata_jax.placement.roles import assign_roles, choose_draft_fill
from tests.engine.support import GOLDEN
from tests.placement.rigs import cpu, gpu

RIG = [gpu(0, 12), gpu(1, 24, "6.1"), gpu(2, 8), gpu(3, 16), cpu()]


@pytest.mark.parametrize(
    ("options", "stages", "drafter"),
    [
        ({}, "gpu:0", "gpu:0"),
        ({"main_device": 2}, "gpu:2", "gpu:2"),
        ({"main_device": "0", "draft_device": "gpu:1"}, "gpu:0", "gpu:1"),
        ({"main_device": "cuda:3", "draft_device": 0}, "gpu:3", "gpu:0"),
        ({"draft_device": "CPU:0"}, "gpu:0", "cpu:0"),
        ({"auto_roles": True}, "gpu:0", "gpu:3"),  # the freest that runs the kernels
        ({"layer_split": "2,3", "split_device": "3,2"}, "gpu:0 gpu:3 gpu:2", "gpu:2"),
        ({"layer_split": 2, "split_device": 0}, "gpu:0 gpu:0", "gpu:0"),
        ({"layer_split": 2}, "gpu:0 gpu:2", "gpu:2"),  # gpu:1 would round differently
        ({"layer_split": "auto", "main_device": 3}, "gpu:3 gpu:0 gpu:2", "gpu:2"),
    ],
    ids=str,
)
def test_roles(options, stages, drafter):
    roles = assign_roles(LoadOptions.of(**options), RIG, has_head=True)
    assert ([each.name for each in roles.stages], roles.drafter.name) == (stages.split(), drafter)


@pytest.mark.parametrize(
    ("options", "rig", "message"),
    [
        ({"main_device": 4}, RIG, "--main-device 4: no such device. There are gpu:0, gpu:1, gpu:2, gpu:3, cpu:0$"),
        ({"draft_device": -1}, RIG, "--draft-device -1: no such device"),
        ({"draft_device": 1}, [cpu()], "--draft-device 1: no such device.*--cpu-devices N"),
        ({"draft_device": "gpu:0"}, [cpu()], "--draft-device gpu:0: no such device"),
        ({"auto_roles": True}, [gpu(0), cpu()], "--auto-roles needs two gpu devices"),
        ({"auto_roles": True, "draft_device": 1}, RIG, "chooses the devices itself"),
        ({"auto_roles": True, "layer_split": 2}, RIG, "--layer-split cannot go with --auto-roles"),
        ({"draft_device": 0, "layer_split": 2}, RIG, "--layer-split cannot go with --draft-device 0"),
        ({"layer_split": 2}, [gpu(0), cpu()], "needs 2 gpu devices.*--split-device 0"),
        ({"layer_split": "1,2", "split_device": 2}, RIG, "2 later stages, but --split-device names 1"),
        ({"layer_split": 2, "split_device": "cpu:0"}, RIG, "cpu:0 computes differently from gpu:0"),
        ({"layer_split": 2, "split_device": 1}, RIG, "gpu:1 computes differently from gpu:0"),
        ({"split_device": 1}, RIG, "--split-device needs --layer-split"),
    ],
)
def test_a_placement_that_cannot_work_names_its_flag(options, rig, message):
    with pytest.raises(StrataError, match=message):
        assign_roles(LoadOptions.of(**options), rig, has_head=True)


@pytest.mark.parametrize("options", [{"auto_roles": True}, {"draft_device": 2}], ids=str)
def test_roles_need_a_draft_head(options):
    with pytest.raises(StrataError, match="needs a draft head"):
        assign_roles(LoadOptions.of(**options), RIG, has_head=False)


@pytest.mark.parametrize(
    ("device", "kernels", "chosen", "reason"),
    [
        (gpu(0), "auto", "cuda", "Pallas kernels"),
        (gpu(0), "reference", "reference", "as --kernels asks"),
        (gpu(0, level="7.5"), "auto", "reference", "falling back to jax.numpy, which is slow"),
        (cpu(), "auto", "reference", "loops for a CPU"),
        (cpu(), "reference", "reference", "stay quantised"),
        (cpu(), "interpret", "interpret", "interpreted"),
    ],
)
@pytest.mark.parametrize("preset", ["flash-next", "35b"])
def test_the_arithmetic_of_a_large_model(hollow_model, preset, device, kernels, chosen, reason):
    model = hollow_model(preset)
    arithmetic = choose_arithmetic(model.config, model.tensors, device, kernels)
    assert (arithmetic.implementation, arithmetic.widen) == (chosen, False)
    assert reason in arithmetic.reason


@pytest.mark.parametrize(("rank", "chosen"), [(704, "cuda"), (768, "reference")])
def test_the_mixers_rows_must_fit_an_rtx_cards_shared_memory(hollow_model, rank, chosen):
    """64 rows of float16, padded by 32 columns, in 99 KiB."""
    model = hollow_model("flash-next", layers=4, rank=rank)
    assert choose_arithmetic(model.config, model.tensors, gpu(0), "auto").implementation == chosen


def test_a_shape_that_the_kernels_do_not_take_is_named():
    model = open_checkpoint(GOLDEN / "hf-qwen35", quantize="q8_0")
    assert choose_arithmetic(model.config, model.tensors, gpu(0), "auto").reason.endswith("not a multiple of 64")
    with pytest.raises(StrataError, match=r"--kernels interpret: .* not a multiple of 64"):
        choose_arithmetic(model.config, model.tensors, cpu(), "interpret")


@pytest.mark.parametrize(
    ("split", "drafter", "setting", "batched", "why"),
    [
        (True, True, None, True, "batched"),
        (True, True, "1", True, "batched"),
        (True, True, "0", False, "window by window"),
        (False, True, "0", True, "applies to a layer split only"),
        (True, False, "1", False, "no drafter"),
    ],
)
def test_the_choice_of_the_drafters_prompt_pass(split, drafter, setting, batched, why):
    choice, reason = choose_draft_fill(split, drafter, setting)
    assert choice == batched and why in reason


def test_an_unknown_choice_is_refused():
    with pytest.raises(StrataError, match="STRATA_SPLIT_MTP_BATCH must be 0 or 1, not 'yes'"):
        choose_draft_fill(True, True, "yes")


def test_the_survey_of_this_machine():
    devices = survey()[-3:]
    assert [each.name for each in devices] == ["cpu:0", "cpu:1", "cpu:2"]
    assert len({each.device for each in devices}) == 3
    assert all(0 < each.free_bytes <= each.total_bytes and not each.kernels for each in devices)
    assert peer_access([gpu(0), *devices[:2]]) == [[True, False, False], [False, True, True], [False, True, True]]


def test_cpu_devices_cannot_be_added_once_jax_runs():
    survey()
    start_runtime(2)
    with pytest.raises(StrataError, match="comes too late: JAX has already started with 3"):
        start_runtime(4)
