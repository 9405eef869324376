"""From a model's name and the options to a plan, and from a plan to a runner."""

import contextlib
import dataclasses
import functools
import gc
import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from pathlib import Path

import jax
import numpy as np

from pallas_kernels.attention import PAGE
from pallas_kernels.rows import TILE
from strata_jax.checkpoint import Checkpoint, open_checkpoint
from strata_jax.compilation_cache import use_compilation_cache
from strata_jax.conversations.prefix_cache import CacheLimits
from strata_jax.engine.scheduler import Limits
from strata_jax.errors import StrataError
from strata_jax.model import Model
from strata_jax.model.patches import forget_traces_if_patched
from strata_jax.model.serving import EditedCheckpoint
from strata_jax.options import LoadOptions
from strata_jax.placement.allocator import warn_of_another_cap
from strata_jax.placement.devices import check_compiler, count_cards, dispatch_in_threads, start_runtime, survey
from strata_jax.placement.expert_profile import Order, read_profile
from strata_jax.placement.host_memory import PinningRefused
from strata_jax.placement.plan import Place, Plan
from strata_jax.placement.planner import make_plan
from strata_jax.placement.prepared_experts import choose_folder
from strata_jax.placement.roles import choose_draft_fill
from strata_jax.runtime.deployment import Deployment
from strata_jax.runtime.runner import Runner, out_of_memory
from strata_jax.runtime.steps import DECODE_REACH

logger = logging.getLogger(__name__)

_SHARE_TO_PIN = 0.95  # of what the driver allows. Mailboxes need some too.


def debugging_mtp() -> bool:
    return os.environ.get("STRATA_DEBUG_MTP", "0") not in ("", "0")


def _as_loaded(model: Model, options: LoadOptions) -> LoadOptions:
    return dataclasses.replace(options, quantize=model.origin.quantize, mmproj=options.mmproj or model.origin.mmproj)


def open_model(model: str | os.PathLike[str] | Model, options: LoadOptions, *, plan_first: bool = True) -> Checkpoint:
    """With `plan_first`, a model on the hub that would not fit is refused before any of its weights are fetched."""
    if isinstance(model, Model):
        if options.lora is not None or options.quantize not in ("none", model.origin.quantize):
            raise StrataError("from_model serves the model's weights as they are; give lora and quantize to load_model")
        if options.mmproj not in (None, "none"):
            raise StrataError("from_model serves the model's own encoder, or none; give mmproj to load_model")
        return EditedCheckpoint.of(open_model(model.origin.name, _as_loaded(model, options), plan_first=False), model)
    if not isinstance(model, str | os.PathLike):
        raise StrataError(f"the model must be a path or a hub id, not {model!r}")
    return open_checkpoint(
        model,
        quantize=options.quantize,
        mtp=options.mtp,
        draft_vocab=options.draft_vocab,
        draft_head_type=options.draft_head_type,
        lora=options.lora,
        mmproj=options.mmproj,
        before_download=functools.partial(_plan_for_this_machine, options=options) if plan_first else None,
    )


def _plan_for_this_machine(checkpoint: Checkpoint, options: LoadOptions) -> Plan:
    start_runtime(options.cpu_devices, options.vram_limit)
    moves_drafter = options.draft_device is not None or options.auto_roles
    may_split = count_cards() > 1 if options.layer_split is None else options.layer_split != "none"
    if may_split or moves_drafter or options.device_processes == "always":
        dispatch_in_threads()
    plan = make_plan(checkpoint, options, survey())
    for place in plan.places:
        check_compiler(place.device)
    return plan


def plan_for(checkpoint: Checkpoint, options: LoadOptions) -> Plan:
    plan = _plan_for_this_machine(checkpoint, options)
    if plan.reads_experts_from_disk:
        plan = dataclasses.replace(plan, expert_folder=choose_folder(checkpoint, options.expert_dir))
    elif options.expert_dir is not None:
        logger.info("--expert-dir has no effect, as no expert has to be read from disk")
    if plan.max_context > checkpoint.config.context_length:
        trained = checkpoint.config.context_length
        logger.warning("--max-context %d is past the %d that the model was trained for", plan.max_context, trained)
    if options.expert_policy != "auto" and plan.expert_policy is None:
        logger.info("--expert-policy has no effect, as all experts fit on the device")
    return plan


def with_a_plan[T](checkpoint: Checkpoint, options: LoadOptions, load: Callable[[Plan], T]) -> T:
    """Nothing tells how much RAM the driver will pin until it refuses. Then the load begins again, with less."""
    plan = plan_for(checkpoint, options)
    while True:
        try:
            return load(plan)
        except PinningRefused as refusal:
            if not plan.pinned:
                raise
            cause, pinned = str(refusal), int(_SHARE_TO_PIN * min(refusal.possible_bytes, plan.pinned))
        gc.collect()  # the traceback has held the arrays
        limit, reuse_memory = plan.ram - plan.pinned + pinned, plan.reuse_memory or options.reuse_memory
        try:
            plan = plan_for(checkpoint, dataclasses.replace(options, ram_limit=limit, reuse_memory=reuse_memory))
        except StrataError as error:
            remedy = "WSL2 allows about half of its RAM, which memory= in .wslconfig raises"
            raise StrataError(f"{cause}, which is too little for this model. {remedy}") from error
        quicker = f"--ram-limit {limit >> 20}MiB --reuse-memory {plan.reuse_memory >> 20}MiB"
        logger.warning("%s, so the model is loaded again within that; %s saves the first try", cause, quicker)


def profile_order(checkpoint: Checkpoint, options: LoadOptions, plan: Plan) -> Order:
    if options.expert_profile is None:
        return []
    if checkpoint.config.moe is None:
        raise StrataError("--expert-profile: this model has no experts")
    order = read_profile(options.expert_profile, checkpoint.config.layers, checkpoint.config.moe.experts)
    if not plan.has_expert_cache:
        logger.info("--expert-profile has no effect, as all experts fit on the device")
    return order


def limits_of(plan: Plan) -> Limits:
    page_bytes, slots = sum(pool.page_bytes for pool in plan.pools), plan.shape.slots
    snapshot_bytes = plan.snapshot_bytes + 4 * PAGE  # a model without recurrent state still has some books to keep
    return Limits(
        slots=slots,
        chunk=plan.chunk,
        window=TILE,
        reach=DECODE_REACH,
        frames=plan.frames,
        shares_slots=any(pool.shares_slots for pool in plan.pools),
        reuse=plan.reuse,
        cache=CacheLimits(PAGE, page_bytes, snapshot_bytes, plan.reuse_memory, plan.idle_frames, conversations=slots),
    )


def _report(checkpoint: Checkpoint, plan: Plan, fill: str) -> None:
    roles = [("main", plan.arithmetic)] * len(plan.stages) + [("drafter", plan.draft_arithmetic)]
    for (role, arithmetic), (device, in_worker) in zip(roles, plan.places, strict=False):
        assert arithmetic is not None
        level = logging.WARNING if arithmetic.reason.startswith("falling back") else logging.INFO
        process = "in a worker process" if in_worker else "in this process"
        logger.log(level, "%s on %s (%s), %s: %s", role, device.name, device.kind, process, arithmetic.reason)
    if checkpoint.encoder:
        logger.info("picture encoder from %s", Path(checkpoint.encoder.source).name)
    if plan.draft_device and checkpoint.draft:
        logger.info("draft head from %s", Path(checkpoint.draft.source).name)
    if plan.expert_policy:
        logger.info("expert policy: %s", plan.expert_policy)
    if plan.expert_folder:
        logger.info("experts from disk: %s", plan.expert_folder)
    if plan.ngram_table:
        logger.info("n-gram table: %s", plan.ngram_table)
    if len(plan.stages) > 1 or plan.draft_device:
        logger.info("drafter's prompt K/V: %s", fill)
    logger.info("%s", plan.choices)
    logger.info("memory:\n%s", plan)
    if debugging_mtp() and checkpoint.draft and plan.draft_device:
        draft, described = checkpoint.draft, "draft head from %s: type %s, vocabulary of %d tokens, %s, on %s"
        mapped = "no token map" if draft.token_map is None else "through a token map"
        logger.warning(described, draft.source, draft.head.type, draft.head.shape[0], mapped, plan.draft_device.name)


def _open_in_worker(model: str | os.PathLike[str], options: LoadOptions, cache: str | None, place: Place) -> Checkpoint:
    """Each kind of card has a compilation cache of its own, as JAX's keys may not tell them apart."""
    dispatch_in_threads()
    kind = re.sub(r"\W+", "-", place.device.kind).lower()
    use_compilation_cache(os.path.join(cache, "workers", kind) if cache else "off")
    return open_model(model, options, plan_first=False)


@contextlib.contextmanager
def _naming_a_shortage() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if shortage := out_of_memory(error):
            raise shortage from None
        raise


@_naming_a_shortage()
def build_runner(
    model: str | os.PathLike[str] | Model,
    checkpoint: Checkpoint,
    options: LoadOptions,
    plan: Plan,
    order: Order,
    end_tokens: tuple[int, ...],
    host_threads: Executor,
) -> Runner:
    if isinstance(model, Model):
        if any(stage.in_worker for stage in plan.stages):
            raise StrataError(
                "from_model cannot give layers to a worker process, which reads the file and would miss the edits. "
                "Keep them in this process, or save the adapters and use Engine.load(..., lora=)"
            )
        options = _as_loaded(model, options)
        model = model.origin.name  # a drafter's worker needs only the file
    forget_traces_if_patched()
    fill_batched, why = choose_draft_fill(
        len(plan.stages) > 1, plan.draft_device is not None, os.environ.get("STRATA_SPLIT_MTP_BATCH")
    )
    _report(checkpoint, plan, why)
    for card in {place.device for place in plan.places if not place.in_worker}:
        has_cache = any(pool.cached for pool in plan.pools if pool.place.device == card)
        warn_of_another_cap(card.device, options.vram_limit, has_cache=has_cache)
    cache = jax.config.jax_compilation_cache_dir if jax.config.jax_enable_compilation_cache else None
    deployment = Deployment(checkpoint, options, plan, order, functools.partial(_open_in_worker, model, options, cache))
    try:
        runner = Runner(
            checkpoint, plan, options, deployment, host_threads, end_tokens=end_tokens, fill_batched=fill_batched
        )
    except BaseException:
        deployment.close(None)
        raise
    executor = "fused, many in one program" if runner.steps.fuses else "staged, a program for each part"
    logger.info("decode steps: %s", executor)
    return runner


def log_first_drafts(logits: np.ndarray) -> None:
    """For STRATA_DEBUG_MTP: `logits` is one row of `Engine.draft_logits`."""
    top = np.argsort(-logits)[:2]
    logger.warning(
        "drafter's top two tokens after ids 0, 1: %s", ", ".join(f"{each} (logit {logits[each]:.3f})" for each in top)
    )
