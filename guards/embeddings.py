"""The inputs of /v1/embeddings as prompts: tokenized as the model was trained, and short enough to fit."""

from dataclasses import dataclass
from functools import cached_property

from ..contract.embedding import EmbeddingConfig
from ..contract.errors import Code, Refusal
from .apis.openai import EmbeddingRequest
from .text.codec import Codec, check_token_ids
from .text.prompts import Prompt, split_prompts

_MAX_INPUTS = 2048  # as at OpenAI
_MAX_TOKENS = 2**21  # in one request
_CHARACTERS_PER_TOKEN = 32  # far more than any ordinary text has
_TIKTOKEN_HINT = "LangChain sends tiktoken's ids unless it has check_embedding_ctx_length=False."


@dataclass(frozen=True)
class EmbeddingGuard:
    config: EmbeddingConfig
    codec: Codec

    def size(self, request: EmbeddingRequest) -> int:
        """How many numbers each vector is to have."""
        for field in ("normalize", "use_activation"):
            if getattr(request, field) not in (None, self.config.is_normalized):
                message = (
                    f"{field} cannot change this model's vectors ({self.config.describe()}); leave it out."
                )
                raise Refusal(Code.UNSUPPORTED_PARAMETER, message, field)
        size = request.dimensions or self.config.default_size
        if size > self.config.full_size:
            message = (
                f"dimensions is {size}, but this model's vectors have {self.config.full_size}; "
                "ask for at most that many, or leave it out."
            )
            raise Refusal(Code.INVALID_VALUE, message, "dimensions")
        return size

    def prompts(self, request: EmbeddingRequest, max_length: int) -> list[Prompt]:
        inputs = split_prompts(request.input, "input")
        if len(inputs) > _MAX_INPUTS:
            message = f"input has {len(inputs)} items, and the limit is {_MAX_INPUTS}; send several requests."
            raise Refusal(Code.INVALID_VALUE, message, "input")
        prompts, num_tokens = [], 0
        for param, given in inputs:
            prompts.append(Prompt(param, self._token_ids(param, given, request, max_length)))
            num_tokens += len(prompts[-1].token_ids)
            if num_tokens > _MAX_TOKENS:
                message = f"Up to {param}, input has over {_MAX_TOKENS} tokens in all; send several requests."
                raise Refusal(Code.INVALID_VALUE, message, "input")
        return prompts

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after every text, such as [CLS] and [SEP]."""
        encoding = self.codec.tokenizer.encode("a")
        text = [index for index, number in enumerate(encoding.sequence_ids) if number is not None]
        return encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]

    def _token_ids(
        self, param: str, given: str | list[int], request: EmbeddingRequest, max_length: int
    ) -> list[int]:
        before, after = ([], []) if request.add_special_tokens is False else self._special_tokens
        room = _kept_length(request, max_length, len(before) + len(after)) - len(before) - len(after)
        if isinstance(given, str):
            own = self._encode(self.config.prompt + given, room) if given else []
        elif given and request.add_special_tokens is None:
            own = _between(before, given, after, param)
        else:
            own = given
        # A text of spaces may have no token of its own, and is embedded if the tokenizer adds any.
        if not given or not (before or own or after):
            raise Refusal(Code.INVALID_VALUE, f"{param} is empty; give some text, or leave it out.", param)
        if len(own) > room and request.truncate_prompt_tokens is None:
            raise Refusal(
                Code.CONTEXT_LENGTH_EXCEEDED,
                f"This model's maximum context length is {max_length} tokens, but {param} has at least "
                f"{len(before) + len(own) + len(after)}. Split it, or send truncate_prompt_tokens: -1 to "
                "embed only its beginning.",
                param,
            )
        try:
            check_token_ids(own, self.codec.vocabulary.num_embeddings, param)
        except Refusal as refusal:
            raise Refusal(refusal.problem.code, f"{refusal} {_TIKTOKEN_HINT}", param) from None
        return [*before, *own[:room], *after]

    def _encode(self, text: str, room: int) -> list[int]:
        """Of a text that is far too long, only enough to fill the room."""
        head = text[: (room + 1) * _CHARACTERS_PER_TOKEN]
        token_ids = self.codec.encode(head, add_special_tokens=False)
        # The cut may change the head's last tokens, so they must be well past those that are kept.
        if len(head) < len(text) and len(token_ids) <= 2 * room:
            return self.codec.encode(text, add_special_tokens=False)
        return token_ids


def _kept_length(request: EmbeddingRequest, max_length: int, num_special: int) -> int:
    wanted = request.truncate_prompt_tokens
    if wanted is None or wanted == -1:
        return max_length
    if not num_special < wanted <= max_length:
        message = f"truncate_prompt_tokens is {wanted}; give {num_special + 1} to {max_length}, or -1."
        raise Refusal(Code.INVALID_VALUE, message, "truncate_prompt_tokens")
    return wanted


def _between(before: list[int], token_ids: list[int], after: list[int], param: str) -> list[int]:
    """Ids that lack the special tokens are most likely another tokenizer's, and would give a wrong vector."""
    own = token_ids[len(before) : max(0, len(token_ids) - len(after))]
    if [*before, *own, *after] != token_ids:
        raise Refusal(
            Code.INVALID_VALUE,
            f"{param} does not look like this model's token ids, which have the form "
            f"[{', '.join(map(str, [*before, '...', *after]))}]. Send text instead. {_TIKTOKEN_HINT} "
            "If the ids are this model's, set add_special_tokens: true to have those added, or false.",
            param,
        )
    return own
