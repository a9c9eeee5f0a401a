"""The entry point of the guards: a body goes in, and jobs, an answer or a refusal come out."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from ..contract.checks import (
    OPENAPI_ROUTE,
    Answered,
    Attempting,
    Check,
    Checked,
    NeedsItems,
    ReplyOptions,
    Verify,
)
from ..contract.errors import Code, Refusal, shown
from ..contract.model import Capacity, Limits
from ..contract.settings import Settings
from .apis.body import read_json, validate
from .apis.openai import (
    ChatRequest,
    CompletionRequest,
    CountChat,
    DetokenizeRequest,
    EmbeddingRequest,
    GenerationRequest,
    ModelRequest,
    TokenizeChat,
    TokenizeText,
)
from .apis.openapi import describe_apis
from .apis.spec import ApiSpec, NeutralRequest
from .apis.translation import Incomplete, Translation, renamed, renaming
from .chat import ChatGuard
from .embeddings import EmbeddingGuard
from .images.attachments import Announce, MissingImages
from .jobs import JobMaker
from .structure import StructureGuard
from .text.codec import Codec, check_token_ids
from .text.prompts import read_prompt, split_prompts

_VERIFY_TIMEOUT_S = 10
_MAX_JOBS = 1024


@dataclass
class Guard:
    settings: Settings
    limits: Limits
    codec: Codec
    chat: ChatGuard
    structure: StructureGuard
    jobs: JobMaker
    embeddings: EmbeddingGuard | None = None  # an embedding model generates no text

    def check(
        self, task: Check, apis: Sequence[ApiSpec], announce: Announce
    ) -> Checked | Answered | NeedsItems:
        if task.route == OPENAPI_ROUTE:
            return Answered(msgspec.json.encode(describe_apis(apis, self.settings.max_logprobs)))
        api = next(api for api in apis if api.name == task.route)
        document = read_json(task.body)
        adapter = self._adapter_for(document.get("model"))
        guard = self._for_request(task.capacity, adapter)
        parsed = api.parse(document)
        if isinstance(parsed, Incomplete):
            if task.items is None:
                return parsed.needs
            parsed = parsed.translate(task.items)
        if isinstance(parsed, Translation):
            return guard._check_translation(parsed, task, announce)
        return guard._check_request(parsed, task, announce)

    def _check_translation(
        self, translation: Translation[NeutralRequest], task: Check, announce: Announce
    ) -> Checked | Answered:
        """Errors name a field as the caller's API does, not as the translated request does."""
        names = translation.names

        def announce_renamed(attempt: Attempting) -> None:
            announce(replace(attempt, param=attempt.param and renamed(attempt.param, names)))

        try:
            with renaming(names):
                answer = self._check_request(translation.request, task, announce_renamed)
        except MissingImages as missing:
            params = {url: renamed(param, names) for url, param in missing.params_by_url.items()}
            raise MissingImages(params) from None
        if isinstance(answer, Answered):
            return answer
        if expectation := answer.options.expectation:
            expectation = replace(expectation, param=renamed(expectation.param, names))
        return replace(
            answer, options=replace(answer.options, expectation=expectation, extras=translation.extras)
        )

    def _check_request(self, request: NeutralRequest, task: Check, announce: Announce) -> Checked | Answered:
        match request:
            case GenerationRequest() if self.embeddings:
                raise self._wrong_route("is an embedding model", "/v1/embeddings", "generate")
            case EmbeddingRequest():
                return self._check_embedding(request, task)
            case ChatRequest():
                return self._check_chat(request, task, announce)
            case CompletionRequest():
                return self._check_completion(request, task, announce)
            case TokenizeChat() | TokenizeText():
                return self._tokenize(request, task, announce)
            case DetokenizeRequest():
                return self._detokenize(request)

    def verify(self, task: Verify, announce: Announce) -> Answered:
        param = task.expectation.param
        announce(Attempting("validating the reply", Code.SCHEMA_VIOLATION, param, _VERIFY_TIMEOUT_S))
        self.structure.verify(task.expectation, task.content, task.tool_calls)
        return Answered()

    def _for_request(self, capacity: Capacity, adapter: str) -> "Guard":
        """The guard with this LoRA adapter and the engine's limits, which vLLM knows only once it runs."""
        if capacity.limits is None and not adapter:
            return self
        limits = capacity.limits or self.limits
        return dataclasses.replace(
            self,
            limits=limits,
            chat=dataclasses.replace(self.chat, limits=limits),
            jobs=dataclasses.replace(self.jobs, limits=limits, adapter=adapter),
        )

    def _adapter_for(self, given: object) -> str:
        """The LoRA adapter that the request names as its model. Empty for the base model."""
        if given in (None, "", *self.settings.model_names):
            return ""
        model = validate(ModelRequest, {"model": given}).model
        if model is None or model not in self.settings.lora_modules:
            message = f"The model {shown(model)} is not served here; use {self.settings.model_names[0]}."
            raise Refusal(Code.MODEL_NOT_FOUND, message, "model")
        return model

    def _check_chat(self, request: ChatRequest, task: Check, announce: Announce) -> Checked:
        if request.top_logprobs and not request.logprobs:
            raise Refusal(Code.INVALID_VALUE, "top_logprobs needs logprobs to be true.", "top_logprobs")
        texts = (part.text or "" for message in request.messages for part in message.content or [])
        self._refuse_if_hopeless(sum(map(len, texts)), request, "messages")
        prompt = self.chat.prompt(request, task.fetched, announce)
        options = ReplyOptions(
            num_logprobs=request.top_logprobs if request.logprobs else None,
            include_reasoning=request.include_reasoning,
            drops_first_space=self.codec.pads_first_word and not request.continue_final_message,
        )
        return self.jobs.make(request, [prompt], options, task, announce)

    def _check_completion(self, request: CompletionRequest, task: Check, announce: Announce) -> Checked:
        given = split_prompts(request.prompt)
        if len(given) * request.n > _MAX_JOBS:
            message = (
                f"{len(given)} prompts with n = {request.n} are more than {_MAX_JOBS} choices; send fewer."
            )
            raise Refusal(Code.INVALID_VALUE, message, "prompt")
        if request.stream and request.prompt_logprobs is not None:
            message = "prompt_logprobs cannot be streamed; use echo with logprobs, or do not stream."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, message, "prompt_logprobs")
        prompts = []
        for param, each in given:
            self._refuse_if_hopeless(len(each) if isinstance(each, str) else 0, request, param)
            prompts.append(
                read_prompt(param, each, self.codec, add_special_tokens=request.add_special_tokens)
            )
        options = ReplyOptions(
            num_logprobs=request.logprobs, num_prompt_logprobs=request.prompt_logprobs, echo=request.echo
        )
        return self.jobs.make(request, prompts, options, task, announce)

    def _check_embedding(self, request: EmbeddingRequest, task: Check) -> Checked:
        if not self.embeddings:
            raise self._wrong_route(
                "generates text and gives no embeddings", "/v1/chat/completions", "pooling"
            )
        size = self.embeddings.size(request)
        prompts = self.embeddings.prompts(request, min(self.limits.max_model_len, task.capacity.num_tokens))
        return self.jobs.make_embeddings(request, prompts, size, task)

    def _wrong_route(self, fact: str, route: str, runner: str) -> Refusal:
        message = (
            f"{self.settings.model_names[0]} {fact}. Use {route}, or start a server with another model. "
            f"If this model can do both, --runner {runner} chooses the other."
        )
        return Refusal(Code.UNSUPPORTED_PARAMETER, message, "model")

    def _refuse_if_hopeless(self, num_characters: int, request: GenerationRequest, param: str) -> None:
        if request.truncate_prompt_tokens is None:
            self.codec.refuse_if_hopeless(num_characters, self.limits.max_model_len, param)

    def _tokenize(self, request: TokenizeChat | TokenizeText, task: Check, announce: Announce) -> Answered:
        if isinstance(request, TokenizeChat):
            token_ids = self.chat.prompt(request, task.fetched, announce).token_ids
        else:
            token_ids = self.codec.encode(request.prompt, add_special_tokens=request.add_special_tokens)
        if isinstance(request, CountChat):
            return Answered(msgspec.json.encode({"input_tokens": len(token_ids)}))
        spellings = (
            list(map(self.codec.tokenizer.id_to_token, token_ids)) if request.return_token_strs else None
        )
        max_model_len = self.settings.limits_within(self.limits, task.capacity).max_model_len
        answer = {"count": len(token_ids), "max_model_len": max_model_len, "tokens": token_ids}
        return Answered(msgspec.json.encode(answer | {"token_strs": spellings}))

    def _detokenize(self, request: DetokenizeRequest) -> Answered:
        check_token_ids(request.tokens, len(self.codec.vocabulary.token_bytes), "tokens")
        text = self.codec.tokenizer.decode(request.tokens, skip_special_tokens=False)
        return Answered(msgspec.json.encode({"prompt": text}))
