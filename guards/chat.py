"""From a conversation to a prompt: parts, template, images, tokens."""

import json
from dataclasses import dataclass
from typing import Any

from ..contract.errors import Code, Refusal, shown
from ..contract.images import ImageLayout, ImagePlanner
from ..contract.model import Limits
from ..contract.settings import Settings
from .apis.openai import Conversation, Message, Part
from .images.attachments import Announce, Attachment, MissingImages, lay_out, place
from .model_facts import ModelFacts
from .structure import StructureGuard
from .text.codec import Codec, check_token_ids
from .text.prompts import Prompt
from .text.template import ChatTemplate, Turn

_PART_TYPES = ("text", "refusal", "image_url", "image_embeds")  # each is also the name of its field
# Other APIs put content in these fields of a message, and dropping it would change the answer.
_OTHER_CONTENT = {
    "audio": "send its transcript as text",
    "function_call": "use tool_calls",
    "images": "send each as an image_url part",
}


@dataclass
class ChatGuard:
    facts: ModelFacts
    limits: Limits
    codec: Codec
    template: ChatTemplate | None
    structure: StructureGuard

    @property
    def settings(self) -> Settings:
        return self.facts.settings

    @property
    def planner(self) -> ImagePlanner | None:
        return self.facts.image_planner

    def prompt(self, request: Conversation, fetched: dict[str, bytes], announce: Announce) -> Prompt:
        attachments: list[Attachment] = []
        turns = [
            _turn(message, f"messages[{index}]", attachments)
            for index, message in enumerate(request.messages)
        ]
        self._check_count(attachments)
        text = self._render(request, turns)
        if missing := {
            url: each.param for each in attachments if (url := each.remote_url) and url not in fetched
        }:
            raise MissingImages(missing)
        layouts = self._lay_out(attachments, fetched, announce)

        # As in transformers: a vision model's processor adds a missing BOS token, and a tokenizer does not.
        bos_token = self.facts.tokenizer.bos_token
        adds_bos = self.facts.has_vision and not (bos_token and text.startswith(bos_token))
        add_special_tokens = adds_bos if request.add_special_tokens is None else request.add_special_tokens
        token_ids = self.codec.encode(self._expand(text, layouts), add_special_tokens=add_special_tokens)
        check_token_ids(token_ids, self.codec.vocabulary.num_embeddings, "messages")
        if not layouts:
            return Prompt("messages", token_ids, self.codec.unescape(text))
        assert self.planner is not None
        (image_token_id,) = self.codec.encode(self.planner.image_token, add_special_tokens=False)
        token_ids, spans, units = place(layouts, token_ids, image_token_id)
        return Prompt("messages", token_ids, self.codec.unescape(text), spans, units, len(layouts))

    def _check_count(self, attachments: list[Attachment]) -> None:
        if attachments and self.planner is None:
            kind = "served without its vision tower" if self.facts.has_vision else "a text model"
            message = f"{self.settings.model_names[0]} is {kind} and cannot see images; send only text."
            raise Refusal(Code.INVALID_IMAGE, message, attachments[0].param)
        if attachments and self.settings.language_model_only:
            message = (
                "This server takes no images. Send only text, or start it without --language-model-only."
            )
            raise Refusal(Code.TOO_MANY_IMAGES, message, "messages")
        if len(attachments) > self.settings.max_images:
            raise Refusal(
                Code.TOO_MANY_IMAGES,
                f"The request has {len(attachments)} images, and the limit is {self.settings.max_images}. "
                "Send fewer, or raise --limit-mm-per-prompt.",
                "messages",
            )

    def _render(self, request: Conversation, turns: list[Turn]) -> str:
        if self.template is None:
            message = "This model has no chat template. Use /v1/completions, or start with --chat-template."
            raise Refusal(Code.INVALID_VALUE, message, "messages")
        if request.continue_final_message and request.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true; drop one."
            raise Refusal(Code.INVALID_VALUE, message, "continue_final_message")
        turns, tools = self.structure.for_template(request, turns)
        try:
            return self.template.render(
                self.codec.escape_markers(turns),
                self.settings.default_chat_template_kwargs
                | self.codec.escape_markers(_variables(request, self.template)),
                self.settings.chat_template_content_format,
                tools=self.codec.escape_markers(tools),
                add_generation_prompt=request.add_generation_prompt is not False
                and not request.continue_final_message,
                continue_final_message=request.continue_final_message,
            )
        except (Refusal, MemoryError):
            raise
        except Exception as error:  # a template is a program, and may raise anything
            message = (
                f"The model's chat template refuses these messages: {self.codec.unescape(str(error))[:500]}"
            )
            raise Refusal(Code.INVALID_VALUE, message, "messages") from error

    def _lay_out(
        self, attachments: list[Attachment], fetched: dict[str, bytes], announce: Announce
    ) -> list[ImageLayout]:
        layouts: list[ImageLayout] = []
        num_tokens = 0
        for attachment in attachments:
            assert self.planner is not None
            layouts.append(lay_out(attachment, self.planner, fetched, announce))
            cost, budget = sum(layouts[-1].lengths), self.limits.max_num_batched_tokens
            if cost > budget and not self.settings.enable_chunked_prefill:
                raise Refusal(
                    Code.IMAGE_EXCEEDS_BATCH_BUDGET,
                    f"The image costs {cost} tokens, and one step holds {budget}. Send a smaller image or "
                    'detail "low", or start with a larger --max-num-batched-tokens or with '
                    "--enable-chunked-prefill.",
                    attachment.param,
                )
            num_tokens += cost
            if num_tokens > self.limits.max_model_len:
                raise Refusal(
                    Code.CONTEXT_LENGTH_EXCEEDED,
                    f"The images up to this one cost {num_tokens} tokens, and the maximum context "
                    f'length is {self.limits.max_model_len}. Send fewer or smaller ones, or detail "low".',
                    attachment.param,
                )
        return layouts

    def _expand(self, text: str, layouts: list[ImageLayout]) -> str:
        if not layouts:
            return text
        assert self.planner is not None
        first, *rest = text.split(self.planner.image_token)
        if len(rest) != len(layouts):
            raise Refusal(
                Code.INVALID_VALUE,
                f"The template placed {len(rest)} of {len(layouts)} images. Put them in user messages.",
                "messages",
            )
        return first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True))


def _turn(message: Message, param: str, attachments: list[Attachment]) -> Turn:
    if message.content is None and message.role != "assistant":
        raise Refusal(Code.INVALID_VALUE, f"{param}.content is required.", f"{param}.content")
    for name, way_out in _OTHER_CONTENT.items():
        if (message.model_extra or {}).get(name):
            text = f"{param}.{name} is not supported: {way_out}."
            raise Refusal(Code.UNSUPPORTED_PARAMETER, text, f"{param}.{name}")
    parts = [
        _part(part, f"{param}.content[{index}]", attachments)
        for index, part in enumerate(message.content or [])
    ]
    if message.refusal:
        parts.append({"type": "text", "text": message.refusal})
    calls = [call.model_dump(include={"id", "type", "function"}) for call in message.tool_calls or []]
    for call in calls:
        if not isinstance(arguments := call["function"]["arguments"], str):
            call["function"]["arguments"] = json.dumps(arguments)
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
        "reasoning_content": message.reasoning or message.reasoning_content,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts} | {name: value for name, value in optional.items() if value}


def _part(part: Part, param: str, attachments: list[Attachment]) -> dict[str, str]:
    if part.type not in _PART_TYPES:
        message = f"{param}.type is {shown(part.type)}; the supported types are {', '.join(_PART_TYPES)}."
        raise Refusal(Code.UNSUPPORTED_PARAMETER, message, f"{param}.type")
    value, param = getattr(part, part.type), f"{param}.{part.type}"
    if value is None:
        raise Refusal(Code.INVALID_VALUE, f"{param} is required.", param)
    if part.type in ("text", "refusal"):
        return {"type": "text", "text": value}
    attachments.append(Attachment(param, Part.model_construct(type=part.type, **{part.type: value})))
    return {"type": "image"}


def _variables(request: Conversation, template: ChatTemplate) -> dict[str, Any]:
    effort = request.reasoning_effort
    if effort is None:
        return request.chat_template_kwargs
    if "reasoning_effort" in template.source:
        return {"reasoning_effort": effort, **request.chat_template_kwargs}
    if effort == "none":
        return {"enable_thinking": False, **request.chat_template_kwargs}
    message = (
        f'reasoning_effort is {shown(effort)}, but this model has no such setting; send "none" or drop it.'
    )
    raise Refusal(Code.UNSUPPORTED_PARAMETER, message, "reasoning_effort")
