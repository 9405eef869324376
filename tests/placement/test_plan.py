"""Plans for the full-size models, from their headers, on machines that need not exist."""

import collections
import dataclasses
import itertools
import os
import re

import jax
import pytest

from strata_jax import StrataError
from strata_jax.checkpoint import open_checkpoint
from strata_jax.options import LoadOptions
from strata_jax.placement.arena import busy_poll_seconds
from strata_jax.placement.planner import make_plan
from strata_jax.placement.remedies import advice
from strata_jax.runners import synth_gguf
from tests.placement.rigs import GIB, cpu, gpu

EXPERTS = 48 * 512
EXPERT_BYTES = 3 * 640 * 2560 * 18 // 64  # in the file, as Q2_0
CARD = [gpu(0, 12), cpu()]


@pytest.fixture(scope="module")
def flash_next(hollow_model):
    """With an n-gram table of the published size."""
    return hollow_model("flash-next", ple_size=20_000_003)


def plan_for(model, rig, **options):
    return make_plan(model, LoadOptions.of(**options), rig)


def size(plan, what, place=None):
    return sum(use.bytes for use in plan.uses if what in f"{use.role} {use.what}" and place in (None, use.place))


def test_a_large_card_holds_everything_and_planning_allocates_nothing(flash_next):
    before = {id(each) for each in jax.live_arrays()}
    plan = plan_for(flash_next, [gpu(0, 139), cpu()])
    assert {id(each) for each in jax.live_arrays()} <= before
    assert (plan.has_expert_cache, plan.expert_slots, plan.ngram_table) == (False, EXPERTS, "device")
    assert plan.total("host") == 0
    in_file = sum(each.nbytes for name, each in flash_next.tensors.items() if name != "per_layer_token_embd")
    assert in_file <= size(plan, "main experts") + size(plan, "dense weights") <= 1.15 * in_file


@pytest.mark.parametrize(("rig", "options"), [(CARD, {}), ([gpu(0), cpu()], {"vram_limit": "12GiB"})])
def test_a_12_gib_card_is_filled_to_within_a_slot(flash_next, rig, options):
    plan = plan_for(flash_next, rig, max_context=32768, **options)
    slot = size(plan, "pool") / plan.expert_slots
    assert EXPERT_BYTES <= slot <= 1.15 * EXPERT_BYTES
    assert 0 <= 12 * GIB - plan.total("gpu:0") < slot
    assert size(plan, "main experts", "host") == EXPERTS * slot
    assert 5500 <= plan.expert_slots < 12 * GIB / EXPERT_BYTES
    assert size(plan, "workspace") < GIB / 10 and plan.pools[0].layout.lent_bytes() > 2 * GIB
    assert size(plan, "embedding", "host") >= flash_next.tensors["token_embd"].nbytes


@pytest.mark.parametrize(("batch", "slots"), [(1, 5500), (4, 5200)])
def test_context_that_is_allowed_and_not_used_costs_no_slots(flash_next, batch, slots):
    short, long = (plan_for(flash_next, CARD, max_context=each, batch=batch) for each in (4096, "128k"))
    assert long.max_context == 131072
    assert short.expert_slots - 2 <= long.expert_slots and long.expert_slots >= slots  # its tokens' ids do


@pytest.mark.parametrize(
    ("rig", "options"),
    [
        ([gpu(0, 23), cpu()], {"ram_limit": "28GiB"}),
        ([gpu(0, 23), cpu(free=28)], {}),
        ([gpu(0, 16), gpu(1, 12), cpu(free=28)], {"layer_split": "auto"}),
    ],
)
def test_experts_that_neither_the_cards_nor_ram_hold_are_on_disk(flash_next, rig, options):
    plan = plan_for(flash_next, rig, max_context=32768, **options)
    in_ram = sum(pool.arena.slots for pool in plan.pools)
    assert plan.experts_on_disk == max(0, EXPERTS + 512 - plan.expert_slots - in_ram)
    assert 1 <= plan.total("disk") / ((EXPERTS + 512) * EXPERT_BYTES) < 1.01
    assert in_ram * EXPERT_BYTES <= size(plan, "arena", "host") < 1.01 * in_ram * EXPERT_BYTES
    assert 0 <= 28 * GIB - plan.total("host") < (2 * EXPERT_BYTES if "ram_limit" in options else GIB)
    assert all(plan.total(place) <= budget for place, budget in plan.budgets)


def test_a_pack_with_five_sizes_of_expert_wastes_none_of_its_cache(hollow_model):
    types = ["IQ3_S"] * 26 + ["IQ2_S"] * 12 + ["IQ4_XS"] * 6 + ["IQ3_XXS"] * 3 + ["Q6_K"] * 2
    pack = hollow_model("flash-next", up=" ".join(types))
    plan = plan_for(pack, [gpu(0, 16), cpu(free=120)], max_context=32768, ngram_table="disk")
    in_file = collections.Counter(
        sum(pack.tensors[f"blk.{layer}.ffn_{part}_exps"].nbytes for part in ("gate", "up", "down")) // 512
        for layer in range(48)
    )
    in_file[max(in_file)] += 1  # the drafter's
    classes = list(zip(plan.pools[0].layout.sizes, sorted(in_file), strict=True))
    assert len(classes) == 5
    unused = 16 * GIB - plan.total("gpu:0")
    assert sum(each.slots * size for each, size in classes) > 0.95 * (size(plan, "pool") + unused)
    shares = [each.slots / (512 * in_file[size]) for each, size in classes]
    assert shares == pytest.approx([shares[0]] * 5, rel=0.02)


@pytest.mark.parametrize(
    ("card", "ram", "place"), [(139, 60, "device"), (48, 60, "host"), (12, 120, "host"), (12, 60, "disk")]
)
def test_the_ngram_table_never_takes_room_from_experts(flash_next, card, ram, place):
    rig = [gpu(0, card), cpu(free=ram)]
    plan = plan_for(flash_next, rig)
    assert plan.ngram_table == place
    assert plan.expert_slots == plan_for(flash_next, rig, ngram_table="disk").expert_slots


@pytest.mark.parametrize(
    "more",
    [{"batch": 4}, {"spec": 4}],
    ids=str,
)
def test_auto_counts_batch_slots_and_the_drafter(flash_next, more):
    lean = {"spec": 1, "reuse": False}
    assert plan_for(flash_next, CARD, **lean | more).expert_slots < plan_for(flash_next, CARD, **lean).expert_slots


def test_a_larger_chunk_borrows_more_slots_and_costs_none(flash_next):
    usual, larger = (plan_for(flash_next, CARD, prefill=chunk, max_context=4096 * 2) for chunk in (4096, 8192))
    assert larger.expert_slots == usual.expert_slots
    assert larger.pools[0].layout.lent_bytes() > 1.5 * usual.pools[0].layout.lent_bytes()
    borrowed = [usual.pools[0].layout.lent_bytes(usual.pools[0].arrays_beside(rows)) for rows in usual.buckets]
    assert borrowed[0] > 2 * borrowed[1] > 2 * borrowed[-1] > 2 * 512 * EXPERT_BYTES


def test_a_page_has_the_bytes_of_keys_values_and_index(flash_next):
    assert plan_for(flash_next, CARD).pools[0].page_bytes == (12 + 1) * 256 * (2 * 2 * 256 + 128 // 4) * 2


def test_moving_the_drafter_gives_its_memory_to_the_cache(flash_next):
    rig = [gpu(0, 12), gpu(1, 8), cpu()]
    together, apart = plan_for(flash_next, rig, layer_split="none"), plan_for(flash_next, rig, draft_device=1)
    slot = size(apart, "pool", "gpu:0") / apart.expert_slots
    assert apart.expert_slots - together.expert_slots == pytest.approx(size(together, "drafter", "gpu:0") / slot, abs=1)
    assert size(apart, "drafter", "gpu:0") == 0
    shared = flash_next.tensors["output"].nbytes + flash_next.tensors["token_embd"].nbytes
    assert size(apart, "drafter weights", "gpu:1") >= size(together, "drafter weights") + shared


def test_an_automatic_split_follows_the_cards_sizes(flash_next):
    plan = plan_for(flash_next, [gpu(0, 24), gpu(1, 12), cpu()], layer_split="auto")
    first, last = plan.stages
    assert [*first.layers, *last.layers] == list(range(48))
    assert len(first.layers) > 2 * len(last.layers)
    assert all(0 <= budget - plan.total(place) < 2 * EXPERT_BYTES for place, budget in plan.budgets)
    assert size(plan, "drafter", "gpu:1") > size(plan, "drafter", "gpu:0") == 0


def test_two_stages_on_one_card_share_its_memory(flash_next):
    plan = plan_for(flash_next, CARD, layer_split=24, split_device=0)
    assert plan.total("gpu:0") <= 12 * GIB
    assert [pool.layout.slots for pool in plan.pools] == [plan_for(flash_next, CARD).expert_slots]


def test_each_device_may_have_its_own_limit(flash_next):
    plan = plan_for(flash_next, [gpu(0), gpu(1), cpu()], draft_device=1, vram_limit="12GiB,6GB")
    assert dict(plan.budgets) == {"gpu:0": 12 * GIB, "gpu:1": 6 * 10**9}


def test_memory_has_no_say_in_the_arithmetic(flash_next):
    plans = [plan_for(flash_next, [gpu(0, free), cpu()]) for free in (11, 24, 139)]
    assert len({(each.invariant, each.window_rows, each.shape.kv, each.arithmetic) for each in plans}) == 1
    assert all(a.expert_slots < b.expert_slots for a, b in itertools.pairwise(plans))


@pytest.mark.parametrize(("options", "least"), [({}, 80), ({"batch": 8, "batch_mtp": True}, 320)])
def test_the_smallest_cache_holds_one_window(flash_next, options, least):
    assert plan_for(flash_next, CARD, expert_cache=least, **options).expert_slots == least
    with pytest.raises(StrataError, match=f"--expert-cache {least - 1} is too small.* minimum of {least} slots"):
        plan_for(flash_next, CARD, expert_cache=least - 1, **options)


@pytest.mark.parametrize(
    ("rig", "options", "message"),
    [
        (
            [gpu(0, 12), dataclasses.replace(cpu(), free_bytes=4 * GIB)],
            {},
            "RAM is short: it would need.* has 4.00 GiB. No flag",
        ),
        (
            [cpu(free=32)],
            {},
            "cpu:0 is short: it would need.* has 32.00 GiB",
        ),  # a cache would only add to the RAM needed
        ([gpu(0), gpu(1), cpu()], {"layer_split": 48}, "--layer-split 48: .* from 1 to 47"),
        ([gpu(0), cpu()], {"layer_split": "9,9", "split_device": "0,0"}, "--layer-split 9,9: 3 stages need rising"),
        (CARD, {"vram_limit": "1GB,2GB,3GB"}, "3 values; give one, or one for each device in the order gpu:0, cpu:0"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_with_numbers_and_a_remedy(flash_next, rig, options, message):
    with pytest.raises(StrataError, match=message):
        plan_for(flash_next, rig, **options)


@pytest.mark.parametrize(
    ("rig", "options", "shortage", "remedies"),
    [
        (
            [gpu(0, 7.4), cpu()],
            {"max_context": 32768, "prefill": 4096},
            "gpu:0 .* 7.40 GiB",
            ["--prefill 1024", "--max-context 1024"],
        ),
        (CARD, {"reuse_memory": "58GiB"}, "RAM .* 60.00 GiB", ["--reuse-memory auto"]),
        (CARD, {"expert_cache": 8000}, "gpu:0 .* 12.00 GiB", ["--expert-cache auto"]),
        (
            CARD,
            {"ngram_table": "host", "vram_limit": "2GiB"},
            "gpu:0 .* 2.00 GiB",
            ["a higher --vram-limit"],
        ),
        (CARD, {"ram_limit": "4GiB"}, "RAM .* 4.00 GiB", ["a higher --ram-limit"]),
    ],
)
def test_a_refusal_names_values_that_fit(flash_next, rig, options, shortage, remedies):
    with pytest.raises(StrataError, match=f"does not fit: .*{shortage}") as refusal:
        plan_for(flash_next, rig, **options)
    assert re.search(r"It fits with (.*)\.\n", str(refusal.value))[1].split(", or with ") == remedies


def test_where_no_flag_is_enough_by_itself_a_refusal_names_several():
    def fits(options):
        return options.kv == "int8" and options.prefill != "auto" and options.prefill <= 600

    assert advice(LoadOptions(batch=4, prefill=4096), 4096, 32768, fits) == "It fits with --kv int8 --prefill 512"


def test_a_dense_model_has_no_expert_cache(tiny_model):
    with pytest.raises(StrataError, match="this model has no experts"):
        plan_for(open_checkpoint(tiny_model("tiny-qwen35")), CARD, expert_cache=64)


def test_a_plan_shows_as_a_table(flash_next):
    plan = plan_for(flash_next, CARD)
    for shown in (str(plan), plan._repr_html_()):
        assert all(
            text in shown for text in ("gpu:0", "drafter", f"{plan.expert_slots} expert slots", "of 12.00 GiB", "host")
        )
    assert len(set(map(len, str(plan).splitlines()))) == 1


def workers_in(plan):
    return [(each.device.name, each.in_worker) for each in plan.places]


@pytest.mark.parametrize(
    ("levels", "options", "wanted"),
    [
        (("8.6", "8.6"), {"draft_device": 1}, [("gpu:0", False), ("gpu:1", False)]),
        (("12.0", "8.6"), {"auto_roles": True}, [("gpu:0", False), ("gpu:1", True)]),
        (("12.0", "7.5"), {"draft_device": 1}, [("gpu:0", False), ("gpu:1", True)]),
        (("12.0", "8.6"), {"layer_split": 2}, [("gpu:0", False), ("gpu:1", True), ("gpu:1", True)]),
        (("8.6", "12.0"), {"main_device": 1, "draft_device": 0}, [("gpu:1", True), ("gpu:0", False)]),
        (("12.0", "8.6"), {"draft_device": "cpu:0"}, [("gpu:0", False), ("cpu:0", False)]),
        (("8.6", "8.6"), {"device_processes": "always"}, [("gpu:0", False), ("gpu:0", True)]),
    ],
    ids=str,
)
def test_a_card_of_another_architecture_than_the_first_gets_a_worker(hollow_model, levels, options, wanted):
    rig = [*(gpu(index, level=level) for index, level in enumerate(levels)), cpu()]
    plan = make_plan(hollow_model("35b", layers=4), LoadOptions.of(**options), rig)
    assert workers_in(plan) == wanted
    assert (plan.draft_arithmetic.implementation == "cuda") == (plan.draft_device.kernels)


def test_two_architectures_in_one_process_are_refused(hollow_model):
    options = LoadOptions.of(draft_device=1, device_processes="never")
    with pytest.raises(StrataError, match=r"gpu:1 has compute capability 8\.6 and gpu:0 has 12\.0"):
        make_plan(hollow_model("35b", layers=4), options, [gpu(0, level="12.0"), gpu(1), cpu()])


def test_a_worker_on_the_same_card_has_its_own_head_and_context(hollow_model):
    model = hollow_model("35b", layers=4)
    one, two = (make_plan(model, LoadOptions.of(device_processes=each), [gpu(0), cpu()]) for each in ("auto", "always"))
    copies = model.tensors["output"].nbytes + model.tensors["token_embd"].nbytes
    assert two.total("gpu:0") - one.total("gpu:0") > copies + (832 << 20)


def test_pages_on_their_way_take_slots_only_where_they_outgrow_the_idle_workspace(flash_next, hollow_model):
    assert size(plan_for(flash_next, CARD), "workspace for decoding") == 4 * 8 * 8 * flash_next.config.vocab
    page = 256 * 48 * 4 * 128 * 2 * 2  # positions, layers, heads, their width, keys and values, bytes
    assert size(plan_for(hollow_model("30b"), CARD), "workspace for decoding") == 5 * page


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("cards", "ram", "preset", "context", "from_disk"),
    [
        ([11.4], 58, "flash-next", 131072, False),
        ([11.4], 58, "iq3", 131072, True),
        ([11.4], 26, "flash-next", 131072, True),
        ([11.4], 26, "iq3", 131072, True),
        ([15.4], 26, "flash-next", 262144, True),
        ([7.4], 58, "flash-next", 32768, False),
        ([7.4], 12, "35b", 131072, True),
        ([23.4], 58, "flash-next", 262144, False),
        ([23.4], 58, "q4-xl", 262144, True),
        ([19.4, 19.4], 88, "flash-next", 262144, False),
        ([19.4, 19.4], 88, "q4-xl", 262144, False),
    ],
    ids=str,
)
def test_a_pc_gets_its_context_with_no_flags(hollow_model, cards, ram, preset, context, from_disk, batch):
    model = hollow_model(preset) if preset == "35b" else hollow_model(preset, ple_size=20_000_003)
    plan = plan_for(model, [*(gpu(*each) for each in enumerate(cards)), cpu(free=ram)], batch=batch)
    assert (plan.max_context, len(plan.stages), plan.shape.kv) == (context, len(cards), "bf16")
    assert plan.chunk >= 1024 and 256 * plan.frames > context
    assert plan.ram <= ram * GIB and plan.reads_experts_from_disk == from_disk
    assert plan.reuse_memory > (0 if from_disk else 2 * GIB)


def test_a_plan_leaves_what_the_process_has_been_seen_to_take_beside_its_arrays(hollow_model):
    """The peaks of full-size runs on an H200: with pictures, and in a warm-up with nothing compiled."""
    plan = plan_for(hollow_model("flash-next"), [gpu(0, 11.4), cpu(free=26)], batch=2, ngram_table="disk")
    assert size(plan, "CUDA context") > 779 << 20
    assert size(plan, "Python, JAX", "host") > 4.83 * GIB


@pytest.mark.parametrize(("preset", "published"), [("mixed", 50_292_326_400), ("q4-xl", 77_017_907_200)])
def test_the_presets_of_real_packs_have_their_experts_bytes(hollow_model, preset, published):
    tensors = hollow_model(preset, ple_size=20_000_003).tensors
    assert sum(each.nbytes for name, each in tensors.items() if name.endswith("_exps")) == published


def test_a_sidecar_head_in_q8_0_plans_too(tmp_path):
    types = dict.fromkeys(["embd", "out", "qkv", "gate", "o", "shared", "shared_down", "up", "down", "hc"], "Q8_0")
    head = synth_gguf.generate("flash-next", tmp_path / "head.gguf", mtp="only", overrides=types, hollow=True)
    model = open_checkpoint(synth_gguf.generate("flash-next", tmp_path / "m.gguf", mtp="none", hollow=True), mtp=head)
    plan = plan_for(model, [gpu(0, 11.4), cpu(free=58)], batch=2, ngram_table="disk")
    assert plan.max_context == 131072 and size(plan, "drafter experts", "host") == 512 * 3 * 640 * 2560 * 34 // 32


def test_a_card_of_another_kind_is_left_alone_and_the_flag_is_named(flash_next):
    other = dataclasses.replace(gpu(1, 24), kind="another card")
    plan = plan_for(flash_next, [gpu(0, 12), other, cpu()])
    assert len(plan.stages) == 1 and "gpu:1 (another card)" in plan.choices and "--layer-split auto" in plan.choices
    assert len(plan_for(flash_next, [gpu(0, 12), gpu(1, 12), cpu()], layer_split="none").stages) == 1
    assert len(plan_for(flash_next, [gpu(0, 139), gpu(1, 139), cpu()]).stages) == 1


def test_auto_stops_at_8192_tokens_on_a_cpu(hollow_model):
    assert plan_for(hollow_model("35b", layers=4), [cpu()]).max_context == 8192


@pytest.mark.parametrize(("cards", "cores", "spins"), [(1, 8, True), (1, 6, False), (2, 8, False), (2, 16, True)])
def test_readers_spin_only_where_half_the_cores_stay_free(flash_next, monkeypatch, cards, cores, spins):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    plan = plan_for(flash_next, [*(gpu(number, 12) for number in range(cards)), cpu(free=20)], max_context=32768)
    assert [pool.arena is not None for pool in plan.pools] == [True] * cards
    assert (busy_poll_seconds(plan) == 0) == spins
