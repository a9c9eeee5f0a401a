"""The one place where jobs are made. Whatever gets through here, the engine can serve."""

import hashlib
from dataclasses import dataclass
from typing import Any

import msgspec

from ..contract.checks import Attempting, Check, Checked, Echo, ReplyOptions
from ..contract.errors import Code
from ..contract.jobs import Job
from ..contract.model import Limits
from ..contract.settings import Settings
from ..contract.sharing import JobSet
from . import fit
from .apis.body import unknown_fields
from .apis.openai import ChatRequest, CompletionRequest, EmbeddingRequest, GenerationRequest
from .apis.structure_fields import ToolFields
from .images.attachments import Announce
from .logprobs import fit_logprobs
from .rules import RULES
from .rules.candidate import Candidate
from .sampling import read_sampling, read_stop_token_ids
from .structure import StructureGuard
from .text.codec import Codec
from .text.prompts import Prompt

_GRAMMAR_TIMEOUT_S = 10
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_MAX_USER_LENGTH = 128
_STRUCTURE_FIELDS = tuple(ToolFields.model_fields)


@dataclass
class JobMaker:
    settings: Settings
    limits: Limits
    codec: Codec
    structure: StructureGuard
    sampling_defaults: dict[str, Any]
    default_max_tokens: int | None
    adapter: str = ""

    def make(
        self,
        request: GenerationRequest,
        prompts: list[Prompt],
        options: ReplyOptions,
        task: Check,
        announce: Announce,
    ) -> Checked:
        is_chat = isinstance(request, ChatRequest)
        chat_max_tokens = self.default_max_tokens or self.limits.max_model_len
        default_max_tokens = chat_max_tokens if is_chat else _COMPLETION_MAX_TOKENS
        chat_text = prompts[0].text if is_chat else None
        limits = self.settings.limits_within(self.limits, task.capacity)
        prompts = [fit.truncate(prompt, request, limits) for prompt in prompts]
        options = fit_logprobs(
            request, prompts, options, self.settings, limits, self.codec.vocabulary.num_logits
        )
        counts = [count for count in (options.num_logprobs, options.num_prompt_logprobs) if count is not None]
        candidate = Candidate(
            request=request,
            prompts=prompts,
            reply_lengths=[
                fit.fit_reply(prompt, request, default_max_tokens, self.limits, task.capacity)
                for prompt in prompts
            ],
            num_top_logprobs=max(counts, default=None),
            settings=self.settings,
            limits=self.limits,
            capacity=task.capacity,
        )
        for rule in RULES:
            rule(candidate)

        if param := next((name for name in _STRUCTURE_FIELDS if name in request.model_fields_set), None):
            announce(Attempting("compiling the schema", Code.INVALID_SCHEMA, param, _GRAMMAR_TIMEOUT_S))
        structure = self.structure.plan(request, chat_text)
        sampling = read_sampling(
            request, self.sampling_defaults, self.codec, is_guided=bool(structure.grammar)
        )
        stop_token_ids = read_stop_token_ids(request, self.codec)
        # As in vLLM, -1 asks for any seed.
        given_seed = None if request.seed == -1 else request.seed
        scores_prompt = options.num_prompt_logprobs is not None or (options.echo and bool(counts))
        jobs = [
            Job(
                prompt_ids=prompt.token_ids,
                seed=task.fallback_seed if given_seed is None else given_seed,
                max_tokens=max_tokens,
                choice_index=choice_index,
                sampling=sampling,
                stop_token_ids=stop_token_ids,
                image_spans=prompt.spans,
                grammar=structure.grammar,
                num_top_logprobs=candidate.num_top_logprobs,
                cache_salt=request.cache_salt,
                adapter=self.adapter,
                next_to_score=1 if scores_prompt and len(prompt.token_ids) > 1 else None,
            )
            for prompt, max_tokens in zip(prompts, candidate.reply_lengths, strict=True)
            for choice_index in range(request.n)
        ]
        options = msgspec.structs.replace(
            options,
            stream=request.stream,
            include_usage=request.stream_options.include_usage
            or request.stream_options.continuous_usage_stats,
            continuous_usage=request.stream_options.continuous_usage_stats,
            stop=tuple(request.stop),
            include_stop_str_in_output=request.include_stop_str_in_output,
            skip_special_tokens=request.skip_special_tokens,
            echoes=tuple(self._echo(prompt, request) for prompt in prompts if options.echo),
            # A grammar constrains the exact text, so with one the first space stays.
            drops_first_space=options.drops_first_space and structure.grammar is None,
            return_token_ids=request.return_token_ids,
            return_tokens_as_token_ids=request.return_tokens_as_token_ids,
            reply_format=structure.reply_format,
            expectation=structure.expectation,
            adapter=self.adapter,
            user=request.user and request.user[:_MAX_USER_LENGTH],
        )
        return Checked(
            jobs, prompts[0].units, _fingerprint(jobs, given_seed), options, unknown_fields(request)
        )

    def make_embeddings(
        self, request: EmbeddingRequest, prompts: list[Prompt], size: int, task: Check
    ) -> Checked:
        jobs = [
            Job(
                prompt_ids=prompt.token_ids,
                seed=task.fallback_seed if request.seed is None else request.seed,
                max_tokens=0,
                cache_salt=request.cache_salt,
                adapter=self.adapter,
                embedding_size=size,
            )
            for prompt in prompts
        ]
        options = ReplyOptions(
            is_base64=request.encoding_format == "base64",
            adapter=self.adapter,
            user=request.user and request.user[:_MAX_USER_LENGTH],
        )
        return Checked(jobs, {}, _fingerprint(jobs, request.seed), options, unknown_fields(request))

    def _echo(self, prompt: Prompt, request: GenerationRequest) -> Echo | None:
        assert isinstance(request, CompletionRequest)
        if prompt.text is None:
            return None
        return Echo(
            prompt.text, self.codec.offsets(prompt.text, add_special_tokens=request.add_special_tokens)
        )


def _fingerprint(jobs: list[Job], given_seed: int | None) -> str:
    """It leaves out a seed that the server chose, or every retry would evade a quarantine."""
    unseeded = [msgspec.structs.replace(job, seed=0) for job in jobs]
    return hashlib.sha256(msgspec.msgpack.encode((given_seed, JobSet.pack(unseeded)))).hexdigest()[:32]
