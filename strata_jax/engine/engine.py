"""The public face of the engine."""

import contextlib
import dataclasses
import functools
import gc
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.checkpoint.storage import listing_files
from strata_jax.conversations.identity import open_store
from strata_jax.decoding.sampling import SamplingParams
from strata_jax.decoding.taps import has_adapters
from strata_jax.engine import loading
from strata_jax.engine.generation import Generation
from strata_jax.engine.handles import Handle, Stream
from strata_jax.engine.loop import EngineLoop
from strata_jax.engine.observations import Observations
from strata_jax.engine.prompts import AnyPrompt, Messages, encode_prompt
from strata_jax.engine.request import Errand, Logits, Request, Scoring, checked_ids
from strata_jax.engine.results import Event, PoolUse, Progress, Result, Score, Stats
from strata_jax.errors import StrataError
from strata_jax.model import Model
from strata_jax.model.points import Hook, Points, point_shape, point_type
from strata_jax.options import LoadOptions, RequestOptions, is_proposer
from strata_jax.placement.expert_profile import write_profile
from strata_jax.placement.plan import Plan, PoolPlan
from strata_jax.placement.ram import return_free_memory
from strata_jax.runtime import warm_up
from strata_jax.runtime.attachments import Attachment
from strata_jax.runtime.programs import under_the_profiler
from strata_jax.text import ChatTemplate, Grammar, Prompt, Tokenizer
from strata_jax.text.branch_points import branch_points

type Listener = Callable[[Event], None]


def _check_window(window: int | None) -> None:
    if window is not None and (not isinstance(window, int) or not 1 <= window <= TILE):
        raise StrataError(f"window must be from 1 to {TILE} rows, not {window!r}")


def _seeds(given: Any, count: int) -> list[int]:
    """For so many prompts, from one seed for all or a list. None is a random one."""
    seeds = list(given) if isinstance(given, list | tuple | range) or np.ndim(given) == 1 else [given] * count
    if len(seeds) != count:
        raise StrataError(f"seed has {len(seeds)} values for {count} prompts; give one, or one for each")
    return [secrets.randbits(63) if each is None else RequestOptions.of(seed=each).seed for each in seeds]


class Engine:
    """A loaded model. Its methods may be called from several threads, whose requests then share the batch slots.

    A prompt is raw text, a list of token ids, or a list of chat messages, which may hold pictures.
    docs/flags.md lists the keywords.
    """

    def __init__(self, model: str | os.PathLike[str] | Model, **options: Any) -> None:
        self._options = LoadOptions.of(**options)
        if isinstance(model, Model) and self._options.reuse_dir is not None:
            raise StrataError("reuse_dir knows a model by its files; write this one with model.save, and load that")
        with listing_files() as files:
            checkpoint = loading.open_model(model, self._options)
        self.name, self.config = checkpoint.name, checkpoint.config
        self._has_adapter = has_adapters(model) if isinstance(model, Model) else bool(checkpoint.adapter)
        self.recommended_sampling: Mapping[str, Any] = checkpoint.sampling
        self.tokenizer = Tokenizer(checkpoint.vocabulary)
        self.template = ChatTemplate.of(checkpoint, self.tokenizer, self._options.image_max_tokens)
        loading.use_compilation_cache(self._options.compilation_cache)

        def start(plan: Plan) -> EngineLoop:
            self.plan, self._order = plan, loading.profile_order(checkpoint, self._options, plan)
            make_runner = functools.partial(
                loading.build_runner, model, checkpoint, self._options, plan, self._order, self.tokenizer.end_ids
            )
            store = None if self._options.reuse_dir is None else open_store(checkpoint, files, self._options, plan)
            return EngineLoop(make_runner, loading.limits_of(plan), store)

        self._open: EngineLoop | None = loading.with_a_plan(checkpoint, self._options, start)
        self._closing = threading.Lock()
        if self.plan.draft_device and loading.debugging_mtp():
            loading.log_first_drafts(self.draft_logits([0, 1], window=TILE)[0])

    @classmethod
    def load(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Load a GGUF (any shard), a Hugging Face folder or a hub id. Every load flag is a keyword."""
        return cls(model, **options)

    @classmethod
    def from_model(cls, model: Model, **options: Any) -> Self:
        """Serve a model from `load_model` as it is now, with its edits and adapters. Later edits do not reach it."""
        if not isinstance(model, Model):
            raise StrataError(f"from_model takes what load_model returns, not a {type(model).__name__}")
        return cls(model, **options)

    @property
    def _loop(self) -> EngineLoop:
        loop = self._open
        if loop is None:
            raise StrataError("this engine is closed")
        return loop

    def close(self) -> None:
        """Cancel what is running and give the memory back, so that another model can load. Later calls raise."""
        if loop := self._open:
            loop.stop()
        with self._closing:
            if loop := self._open:
                self._open = None
                loop.scheduler.forget_all()
                loop.runner.close()
                del loop
                gc.collect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def encode(self, prompt: AnyPrompt, *, tools: Messages | None = None, **template_variables: Any) -> list[int]:
        """A prompt's token ids. Messages go through the chat template, with `tools` and any variables it takes.

        Ids cannot hold a picture. `template.prompt(messages)` gives both.
        """
        return self._prompt(prompt, tools=tools, **template_variables).text_ids()

    def _prompt(self, prompt: AnyPrompt, /, **for_template: Any) -> Prompt:
        model = self.tokenizer, self.template, self.config.vocab, self.plan.max_context
        return encode_prompt(prompt, *model, **for_template)

    def _attachment(self, options: RequestOptions) -> Attachment | None:
        points = Points.of(self.config, options.hooks, options.capture)
        proposer = options.drafter if is_proposer(options.drafter) else None
        if not (options.adapter or self._has_adapter):
            raise StrataError("adapter=False turns a LoRA adapter off, and none is loaded; load one with lora=")
        if not points and proposer is None and options.adapter:
            return None
        return Attachment(self.config, self.plan, points, proposer, adapter=options.adapter)

    def _observations(self, attachment: Attachment | None, *, record: bool) -> Observations:
        config, names = self.config, attachment.points.capture if attachment else ()
        captured: dict[str, np.ndarray] = {
            name: np.zeros((0, *point_shape(config, name)), point_type(name)) for name in names
        }
        experts = np.zeros((0, config.layers, config.moe.used), np.int32) if record and config.moe else None
        return Observations(captured, experts)

    def _generations(
        self, prompts: Iterable[AnyPrompt], given: Mapping[str, Any], grammar: Grammar | None = None
    ) -> list[Generation]:
        prompts = list(prompts)
        seeds = _seeds(given.get("seed", 0), len(prompts))
        options = RequestOptions.of(**{**given, "seed": 0})
        checked_ids(options.logit_bias or (), self.config.vocab, "logit_bias")
        defies_grammar = options.ignore_eos or options.drafter is not None
        if grammar and (options.json_schema is not None or defies_grammar):
            raise StrataError("a grammar, as of enforced calls, cannot go with json_schema, ignore_eos or a drafter")
        if options.json_schema is not None and defies_grammar:
            raise StrataError("json_schema cannot go with ignore_eos or a drafter")
        attachment = self._attachment(options)  # one for all, so that they share windows
        return [
            self._reply_to(self._prompt(prompt), dataclasses.replace(options, seed=seed), grammar, attachment)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]

    def _generation(self, prompt: AnyPrompt, given: Mapping[str, Any], grammar: Grammar | None = None) -> Generation:
        return self._generations([prompt], given, grammar)[0]

    def _reply_to(
        self, prompt: Prompt, options: RequestOptions, grammar: Grammar | None, attachment: Attachment | None
    ) -> Generation:
        ids = prompt.ids
        if options.json_schema is not None:
            reasoning = self.template.starts_in_reasoning(ids)
            grammar = Grammar(self.tokenizer, self.config.vocab, options.json_schema, after_reasoning=reasoning)
        max_length = min(len(ids) + options.max_new_tokens, self.plan.max_context)
        observed = self._observations(attachment, record=options.record)
        shared = {name: getattr(options, name) for name in SamplingParams._fields if hasattr(options, name)}
        sampling = SamplingParams.of(
            **shared, logit_bias=options.logit_bias, prompt_length=len(ids), alternatives=options.logprobs
        )
        request = Generation(
            ids, options, sampling, max_length, self.tokenizer, self.config.vocab, grammar, attachment, observed
        )
        if self._options.reuse:
            request.branch_points = branch_points(request.prompt, self.template, self.tokenizer)
        request.pictures = prompt.pictures
        request.result.expert_slots, request.result.image_tokens = self.plan.expert_slots, prompt.image_tokens
        return request

    def _start(self, requests: Sequence[Request], on_event: Listener | None = None) -> list[Handle[Any]]:
        loop = self._loop
        handles: list[Handle[Any]] = [Handle(loop, request, on_event) for request in requests]
        loop.submit(requests)
        return handles

    def _run(self, requests: Sequence[Request]) -> list[Any]:
        self._loop.refuse_reentry()
        handles = self._start(requests)
        try:
            return [handle.result for handle in handles]
        finally:
            for handle in handles:  # after an error or an interrupt, nobody wants the others
                handle.cancel()

    def submit(
        self,
        prompt: AnyPrompt,
        *,
        on_event: Listener | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        grammar: Grammar | None = None,
        scope: str = "",
        **options: Any,
    ) -> Handle[Result]:
        """Start a reply in the background. The options are those of `generate`.

        `on_event` receives each event on the engine's own thread, so it must be quick and must not wait for the engine.
        So does `on_progress`, as the prompt is read. `grammar` constrains the reply, which uses it up. Only requests of
        one `scope` reuse each other's tokens.
        """
        if not isinstance(scope, str):
            raise StrataError(f"scope must be a string, not {scope!r:.80}")
        request = self._generation(prompt, options, grammar)
        request.scope, request.on_progress = scope, on_progress or request.on_progress
        return self._start([request], on_event)[0]

    def generate(self, prompt: AnyPrompt, **options: Any) -> Result:
        """Continue a prompt. The keywords are those of `RequestOptions`: max_new_tokens, temperature, hooks, ..."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[AnyPrompt], **options: Any) -> list[Result]:
        """Each prompt gives what it gives alone. `batch` of them are decoded together, and the rest queue."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise StrataError("generate_batch takes a list of prompts")
        return self._run(self._generations(prompts, options))

    def stream(self, prompt: AnyPrompt, **options: Any) -> Stream:
        """Unlike a submitted reply, it runs only while it is read, or while other requests run."""
        request = self._generation(prompt, options)
        request.lazy = True
        return Stream(self._start([request])[0], request.result)

    def chat(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Result:
        """Reply to OpenAI-shaped messages. `template_variables` is for the likes of `enable_thinking`."""
        return self.generate(self.template.prompt(messages, tools=tools, **(template_variables or {})), **options)

    def _scoring(self, prompt: AnyPrompt, **given: Any) -> Request:
        checked, options = self._prompt(prompt), RequestOptions.of(**given)
        if len(checked.ids) < 2:
            raise StrataError("scoring needs at least two tokens")
        attachment = self._attachment(options)
        return Scoring(checked, attachment, self._observations(attachment, record=options.record), options.logprobs)

    def score(
        self,
        prompt: AnyPrompt,
        *,
        logprobs: int = 0,
        record: bool = False,
        hooks: Mapping[str, Hook] | None = None,
        capture: Iterable[str] | None = None,
        adapter: bool = True,
    ) -> Score:
        """Each token's log-probability and the perplexity; with `logprobs`, that many alternatives at each position.

        `record` keeps each token's experts. `hooks`, `capture` and `adapter` are those of `generate`.
        """
        request = self._scoring(prompt, logprobs=logprobs, record=record, hooks=hooks, capture=capture, adapter=adapter)
        return self._run([request])[0]

    def score_batch(self, prompts: Iterable[AnyPrompt], **options: Any) -> list[Score]:
        """`score` of each prompt, with the same keywords."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise StrataError("score_batch takes a list of prompts")
        if unknown := options.keys() - {"logprobs", "record", "hooks", "capture", "adapter"}:
            raise StrataError(f"score_batch takes logprobs, record, hooks, capture and adapter, not {min(unknown)}")
        return self._run([self._scoring(prompt, **options) for prompt in prompts])

    def submit_score(
        self,
        prompt: AnyPrompt,
        *,
        logprobs: int = 0,
        record: bool = False,
        hooks: Mapping[str, Hook] | None = None,
        capture: Iterable[str] | None = None,
        adapter: bool = True,
        on_event: Listener | None = None,
    ) -> Handle[Score]:
        """`score` in the background. Its only event is the last."""
        request = self._scoring(prompt, logprobs=logprobs, record=record, hooks=hooks, capture=capture, adapter=adapter)
        return self._start([request], on_event)[0]

    def logits(
        self,
        prompt: AnyPrompt,
        *,
        window: int | None = None,
        hooks: Mapping[str, Hook] | None = None,
        adapter: bool = True,
    ) -> np.ndarray:
        """float32[n, vocab]. With `window`, read that many rows at a time by the decoding program."""
        _check_window(window)
        attachment = self._attachment(RequestOptions.of(hooks=hooks, adapter=adapter))
        return self._run([Logits(self._prompt(prompt), attachment, self.config.vocab, "logits", window)])[0]

    def draft_logits(self, prompt: AnyPrompt, *, window: int | None = None) -> np.ndarray:
        """float32[n - 1, vocab]: row i pairs the state at i with token i + 1. Tokens never drafted have -inf."""
        if self.plan.draft_device is None:
            raise StrataError("no draft head is loaded: the model has none, or spec is under 2")
        _check_window(window)
        return self._run([Logits(self._prompt(prompt), None, self.config.vocab, "draft logits", window)])[0]

    def warm_up(self, *, time_drafts: bool = True) -> None:
        """Compile all that requests can need. Otherwise the first to need a program does, while others wait.

        Timing the drafts takes a fused step apart, into programs that are wasted if no request will ask for that.
        """
        for task in warm_up.tasks(self._loop.runner, self._options, time_drafts=time_drafts):
            self._run([Errand(task)])
        return_free_memory()

    def stats(self) -> Stats:
        scheduler, runner = self._loop.scheduler, self._loop.runner
        idle = len(scheduler.pool.idle)
        running = scheduler.pool.frames - scheduler.pool.room

        def use_of(pool: PoolPlan) -> PoolUse:
            kv_bytes, idle_bytes = running * pool.page_bytes, idle * pool.page_bytes
            free = max(0, pool.layout.own_pages - running - idle) * pool.page_bytes
            experts = pool.layout.nbytes - kv_bytes - idle_bytes - free if pool.cached else 0
            return PoolUse(pool.place.device.name, experts, kv_bytes, idle_bytes, free)

        return Stats(
            waiting=len(scheduler.waiting),
            running=len(scheduler.active),
            slots=self.plan.shape.slots,
            prefix_cache_bytes=scheduler.prefix_cache.held_bytes,
            expert_hits=runner.steps.traffic.hits,
            expert_misses=runner.steps.traffic.misses,
            expert_bytes_moved=runner.steps.traffic.bytes_moved,
            expert_disk_reads=runner.deployment.transfers.disk_reads.total,
            failure=str(runner.failure) if runner.failure else None,
            pools=tuple(map(use_of, self.plan.pools)),
        )

    @contextlib.contextmanager
    def profile(self, folder: str | os.PathLike[str]) -> Iterator[None]:
        """Trace what runs inside the block, for XProf and Perfetto.

        Each part of a step runs as its own program meanwhile, as a trace shows only one pass of a fused loop.
        """
        _ = self._loop  # a closed engine says so
        folder = os.path.expanduser(folder)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise StrataError(f"cannot write a trace to {folder}: {error.strerror}") from error
        with under_the_profiler(), jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            yield

    def save_expert_profile(self, path: str | os.PathLike[str]) -> None:
        """Write the experts in order of their use so far, for `expert_profile=`."""
        if not self.plan.has_expert_cache or self.config.moe is None:
            raise StrataError(
                "only an expert cache counts uses, and this engine has none; load it with --expert-cache N"
            )
        ((uses,),) = self._run([Errand(lambda runner, _: runner.memory.expert_uses())])
        write_profile(path, uses[: self.config.layers, : self.config.moe.experts], self._order)
