"""The public face of the engine."""

import collections
import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from pallas_kernels.rows import TILE
from strata_jax.engine import loading, reading
from strata_jax.engine.job import Generation, Job, checked_ids
from strata_jax.engine.results import Result, Score, Token
from strata_jax.engine.scheduler import Scheduler, out_of_memory
from strata_jax.errors import StrataError
from strata_jax.options import GenerateOptions, LoadOptions
from strata_jax.placement.expert_profile import write_profile
from strata_jax.placement.host_memory import HostMemory
from strata_jax.text import ChatTemplate, Grammar, Tokenizer

type Messages = Sequence[Mapping[str, Any]]
type Prompt = str | Sequence[int] | Messages | np.ndarray | jax.Array


def encode_prompt(
    prompt: Prompt,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    vocab: int,
    max_context: int,
    /,
    *,
    tools: Messages | None = None,
    **template_variables: Any,
) -> list[int]:
    """`Engine.encode`, for a model that has not been loaded yet."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        prompt = template.encode(prompt, tools=tools, **template_variables)
    elif tools or template_variables:
        raise StrataError("tools and template variables need a list of chat messages")
    elif isinstance(prompt, str):
        prompt = tokenizer.encode(prompt)
    ids = checked_ids(prompt, vocab, "the prompt")
    if not ids:
        raise StrataError("the prompt is empty")
    if len(ids) > max_context:
        raise StrataError(f"the prompt has {len(ids)} tokens, past the context of {max_context}; raise --max-context")
    return ids


class Stream(Iterator[str]):
    """A reply's text, piece by piece. `result` is complete once it ends. Closing or dropping it cancels the request."""

    def __init__(self, engine: "Engine", prompt: Prompt, options: dict[str, Any]) -> None:
        self._tokens: collections.deque[Token | None] = collections.deque()
        self._engine, self._job = engine, None
        self._job = engine._submit(prompt, options, self._tokens.append)
        self.result = self._job.result

    def __next__(self) -> str:
        while self._job is not None:
            if not self._tokens:
                self._engine._wait([self._job], lambda: self._tokens)
            token = self._tokens.popleft()
            if token is None:
                error, self._job = self._job.error, None
                if error:
                    raise error
            elif token.text:
                return token.text
        raise StopIteration

    def close(self) -> None:
        if self._job is not None:
            self._job.cancel()

    __del__ = close


class Engine:
    """A loaded model. Its methods may be called from several threads, whose requests then share the batch slots.

    A prompt is raw text, a list of token ids, or a list of chat messages. docs/flags.md lists the keywords.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._options = LoadOptions.of(**options)
        self._checkpoint = checkpoint = loading.open_model(model, self._options)
        self.name, self.config = checkpoint.name, checkpoint.config
        self.tokenizer = Tokenizer(checkpoint.vocabulary)
        self._template = ChatTemplate(checkpoint.vocabulary, self.tokenizer)
        loading.use_compilation_cache(self._options.compilation_cache)
        self.plan = loading.plan_for(checkpoint, self._options)
        self._host, self._order = HostMemory(), loading.profile_order(checkpoint, self._options, self.plan)
        try:
            pipeline = loading.build_pipeline(
                checkpoint, self._options, self.plan, self._order, self.tokenizer.end_ids, self._host
            )
        except RuntimeError as error:
            if shortage := out_of_memory(error):
                raise shortage from None
            raise
        self._open: Scheduler | None = Scheduler(pipeline, self.plan, self._options)
        if pipeline.drafter and loading.debugging_mtp():
            loading.log_first_drafts(self.draft_logits([0, 1], window=TILE)[0])

    @classmethod
    def load(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Load a GGUF (any shard), a Hugging Face folder or a hub id. Every load flag is a keyword."""
        return cls(model, **options)

    @property
    def _scheduler(self) -> Scheduler:
        if self._open is None:
            raise StrataError("this engine is closed")
        return self._open

    def close(self) -> None:
        """Cancel what is running and give the memory back, so that another model can load."""
        if self._open is not None:
            self._open.close()
            self._open = None
            gc.collect()
            self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def encode(self, prompt: Prompt, *, tools: Messages | None = None, **template_variables: Any) -> list[int]:
        """A prompt's token ids. Messages go through the chat template, with `tools` and any variables it takes."""
        model = self.tokenizer, self._template, self.config.vocab, self.plan.max_context
        return encode_prompt(prompt, *model, tools=tools, **template_variables)

    def _prepare(
        self, prompt: Prompt, given: dict[str, Any], listener: Callable[[Token | None], None] | None = None
    ) -> Generation:
        options, ids, grammar = GenerateOptions.of(**given), self.encode(prompt), None
        if options.json_schema is not None:
            if options.ignore_eos or options.drafter:
                raise StrataError("json_schema cannot go with ignore_eos or a drafter")
            reasoning = self._template.starts_in_reasoning(ids)
            grammar = Grammar(self.tokenizer, self.config.vocab, options.json_schema, after_reasoning=reasoning)
        limit = min(len(ids) + options.max_new_tokens, self.plan.max_context)
        job = Generation(ids, options, limit, self.tokenizer, grammar, listener)
        job.result.expert_slots = self.plan.expert_slots
        return job

    def _submit(self, prompt: Prompt, given: dict[str, Any], listener: Callable[[Token | None], None]) -> Generation:
        job = self._prepare(prompt, given, listener)
        self._scheduler.submit(job)
        return job

    def _wait(self, jobs: Sequence[Job], satisfied: Callable[[], Any]) -> None:
        try:
            self._scheduler.run_until(satisfied)
        except BaseException:
            for job in jobs:
                job.cancel()
            raise

    def _run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._scheduler.submit(job)
        self._wait(jobs, lambda: all(job.done for job in jobs))
        for job in jobs:
            if job.error:
                raise job.error

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Continue a prompt. The keywords are those of `GenerateOptions`: max_new_tokens, temperature, stop, ..."""
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(self, prompts: Iterable[Prompt], **options: Any) -> list[Result]:
        """Each prompt gives what it gives alone. `batch` of them are decoded together, and the rest queue."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise StrataError("generate_batch takes a list of prompts")
        jobs = [self._prepare(prompt, options) for prompt in prompts]
        self._run(jobs)
        return [job.result for job in jobs]

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        return Stream(self, prompt, options)

    def chat(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Result:
        """Reply to OpenAI-shaped messages. `template_variables` is for the likes of `enable_thinking`."""
        return self.generate(self._template.encode(messages, tools=tools, **(template_variables or {})), **options)

    def _reading_job(self, ids: list[int], reader: Callable[..., Iterator[None]], *arguments: Any) -> Job:
        job = Job(ids)
        job.reading = reader(self._scheduler.pipeline, job, self.plan.chunk, *arguments)
        return job

    def _read(self, job: Job) -> None:
        self._run([job])
        if job.cancelled:
            raise StrataError("the engine was closed while it read")

    def _prepare_score(self, prompt: Prompt, logprobs: int) -> tuple[Job, Callable[[], Score]]:
        """A job to submit, and what gives its score once it is done."""
        ids, count = self.encode(prompt), GenerateOptions.of(logprobs=logprobs).logprobs
        if len(ids) < 2:
            raise StrataError("scoring needs at least two tokens")
        parts: list[Any] = []

        def score() -> Score:
            own, *top = (np.concatenate(each)[:-1] for each in zip(*parts, strict=True))
            rows = zip(*(each[:, :count].tolist() for each in reversed(top)), strict=True)
            return Score(ids, own, [list(zip(*row, strict=True)) for row in rows])

        return self._reading_job(ids, reading.read_scores, count > 0, parts), score

    def score(self, prompt: Prompt, *, logprobs: int = 0) -> Score:
        """Each token's log-probability and the perplexity; with `logprobs`, that many alternatives at each position."""
        job, score = self._prepare_score(prompt, logprobs)
        self._read(job)
        return score()

    def _logits(
        self, prompt: Prompt, window: int | None, reader: Callable[..., Iterator[None]], fewer: int
    ) -> np.ndarray:
        if window is not None and (not isinstance(window, int) or not 1 <= window <= TILE):
            raise StrataError(f"window must be from 1 to {TILE} rows, not {window!r}")
        ids = self.encode(prompt)
        out = np.full((len(ids) - fewer, self.config.vocab), -np.inf, np.float32)
        self._read(self._reading_job(ids, reader, window, out))
        return out

    def logits(self, prompt: Prompt, *, window: int | None = None) -> np.ndarray:
        """float32[n, vocab]. With `window`, read that many rows at a time by the decoding program."""
        return self._logits(prompt, window, reading.read_logits, 0)

    def draft_logits(self, prompt: Prompt, *, window: int | None = None) -> np.ndarray:
        """float32[n - 1, vocab]: row i pairs the state at i with token i + 1. Tokens never drafted have -inf."""
        if self._scheduler.pipeline.drafter is None:
            raise StrataError("no draft head is loaded: the model has none, or spec is under 2")
        return self._logits(prompt, window, reading.read_draft_logits, 1)

    @contextlib.contextmanager
    def profile(self, folder: str | os.PathLike[str]) -> Iterator[None]:
        """Trace what runs inside the block, for XProf and Perfetto.

        Each stage of a round runs as its own program meanwhile, as a trace misses most of a burst's kernels.
        """
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise StrataError(f"cannot write a trace to {folder}: {error.strerror}") from error
        scheduler = self._scheduler
        scheduler.bursts = False
        try:
            with jax.profiler.trace(os.fspath(folder), create_perfetto_trace=True, profiler_options=options):
                yield
        finally:
            scheduler.bursts = scheduler.pipeline.can_burst

    def save_expert_profile(self, path: str | os.PathLike[str]) -> None:
        """Write the experts in order of their use so far, for `expert_profile=`. No request may be running."""
        stages = self._scheduler.pipeline.stages
        if self.config.moe is None or not any(stage.cache for stage in stages):
            raise StrataError(
                "only an expert cache counts uses, and this engine has none; load it with --expert-cache N"
            )
        unused = functools.partial(np.zeros, dtype=np.int32)
        uses = [
            stage.cache.directory.uses if stage.cache else unused((len(stage.states), self.config.moe.experts))
            for stage in stages
        ]
        write_profile(path, np.concatenate(uses), self._order)
