"""A checked prompt, and the prompts of /v1/completions."""

from dataclasses import dataclass, field, replace
from typing import TypeGuard

import msgspec

from ...contract.errors import Code, Refusal, shown
from ...contract.images import ImageSpan, ImageUnit
from .codec import Codec, check_token_ids

_PROMPT_FORMS = "a string, a list of token ids, or a list of either"


@dataclass(frozen=True)
class Prompt:
    param: str
    token_ids: list[int]
    text: str | None = None
    spans: tuple[ImageSpan, ...] = ()
    units: dict[str, ImageUnit] = field(default_factory=dict)
    num_images: int = 0

    def keep_last(self, num_tokens: int) -> "Prompt":
        cut = len(self.token_ids) - num_tokens
        if cut <= 0:
            return self
        if self.spans and self.spans[0].start < cut:
            raise Refusal(
                Code.INVALID_VALUE,
                f"truncate_prompt_tokens is {num_tokens}, which would cut into an image. Raise it to "
                f"{len(self.token_ids) - self.spans[0].start}, or leave the image out.",
                "truncate_prompt_tokens",
            )
        spans = tuple(msgspec.structs.replace(span, start=span.start - cut) for span in self.spans)
        return replace(self, token_ids=self.token_ids[cut:], text=None, spans=spans)


def split_prompts(given: object, name: str = "prompt") -> list[tuple[str, str | list[int]]]:
    """Each prompt in the field, with its name."""
    if isinstance(given, str) or _is_token_ids(given):
        return [(name, given)]
    if isinstance(given, list) and all(isinstance(each, str) or _is_token_ids(each) for each in given):
        return [(f"{name}[{index}]", each) for index, each in enumerate(given)]
    raise Refusal(Code.INVALID_VALUE, f"{name} is {shown(given)}, but it must be {_PROMPT_FORMS}.", name)


def read_prompt(param: str, given: str | list[int], codec: Codec, *, add_special_tokens: bool) -> Prompt:
    """A completion's prompt is the caller's own template, so markers in it are markers."""
    if isinstance(given, str):
        prompt = Prompt(param, codec.encode(given, add_special_tokens=add_special_tokens), given)
    else:
        prompt = Prompt(param, given)
    check_token_ids(prompt.token_ids, codec.vocabulary.num_embeddings, param)
    return prompt


def _is_token_ids(given: object) -> TypeGuard[list[int]]:
    return isinstance(given, list) and all(type(each) is int for each in given)
