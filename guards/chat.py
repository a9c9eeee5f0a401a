"""From a conversation to a prompt: parts, template, images, tokens."""

from dataclasses import dataclass

from ..contract.errors import Code, Refusal
from ..contract.images import AnyImageLayout, ImageLayout, ImagePlanner
from ..contract.model import Limits
from ..contract.settings import Settings
from .apis.openai import Conversation
from .conversation import Renderer, read_turns
from .images.attachments import Announce, Attachment, MissingImages, lay_out, place
from .model_facts import ModelFacts
from .text.codec import Codec, check_token_ids
from .text.prompts import Prompt


@dataclass
class ChatGuard:
    facts: ModelFacts
    limits: Limits
    codec: Codec
    renderer: Renderer | None

    @property
    def settings(self) -> Settings:
        return self.facts.settings

    @property
    def planner(self) -> ImagePlanner | None:
        return self.facts.image_planner

    def prompt(self, request: Conversation, fetched: dict[str, bytes], announce: Announce) -> Prompt:
        turns, attachments = read_turns(request.messages)
        self._check_count(attachments)
        if self.renderer is None:
            message = "This model has no chat template. Use /v1/completions, or start with --chat-template."
            raise Refusal(Code.INVALID_VALUE, message, "messages")
        text, image_order = self.renderer.render(request, turns)
        attachments = [attachments[index] for index in image_order]
        if missing := {
            url: each.param for each in attachments if (url := each.remote_url) and url not in fetched
        }:
            raise MissingImages(missing)
        layouts = self._lay_out(attachments, fetched, announce)

        # As in transformers: a vision model's processor adds a missing BOS token, and a tokenizer does not.
        adds_bos = self.facts.has_vision and not self._starts_with_bos(text)
        add_special_tokens = adds_bos if request.add_special_tokens is None else request.add_special_tokens
        token_ids = self.codec.encode(self._expand(text, layouts), add_special_tokens=add_special_tokens)
        check_token_ids(token_ids, self.codec.vocabulary.num_embeddings, "messages")
        if not layouts:
            return Prompt("messages", token_ids, self.codec.unescape(text))
        assert self.planner is not None
        (placeholder_id,) = self.codec.encode(self.planner.placeholder_token, add_special_tokens=False)
        token_ids, spans, units = place(layouts, token_ids, placeholder_id)
        return Prompt("messages", token_ids, self.codec.unescape(text), spans, units, len(layouts))

    def _starts_with_bos(self, text: str) -> bool:
        bos_token = self.facts.tokenizer.bos_token
        return bool(bos_token and text.startswith(bos_token))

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

    def _lay_out(
        self, attachments: list[Attachment], fetched: dict[str, bytes], announce: Announce
    ) -> list[AnyImageLayout]:
        layouts: list[AnyImageLayout] = []
        num_tokens = 0
        for attachment in attachments:
            assert self.planner is not None
            layouts.append(lay_out(attachment, self.planner, fetched, announce))
            self._check_fits_a_step(layouts[-1], attachment.param)
            num_tokens += sum(layouts[-1].lengths)
            if num_tokens > self.limits.max_model_len:
                raise Refusal(
                    Code.CONTEXT_LENGTH_EXCEEDED,
                    f"The images up to this one cost {num_tokens} tokens, and the maximum context "
                    f'length is {self.limits.max_model_len}. Send fewer or smaller ones, or detail "low".',
                    attachment.param,
                )
        return layouts

    def _check_fits_a_step(self, layout: AnyImageLayout, param: str) -> None:
        budget = self.limits.max_num_batched_tokens
        if (
            isinstance(layout, ImageLayout)
            and layout.is_bidirectional
            and (cost := max(layout.lengths)) > budget
        ):
            raise Refusal(
                Code.IMAGE_EXCEEDS_BATCH_BUDGET,
                f"The image has {cost} tokens that attend to each other and so need one step, which holds "
                f"{budget}. Start with --max-num-batched-tokens {cost} or more.",
                param,
            )
        if (cost := sum(layout.lengths)) > budget and not self.settings.enable_chunked_prefill:
            raise Refusal(
                Code.IMAGE_EXCEEDS_BATCH_BUDGET,
                f"The image costs {cost} tokens, and one step holds {budget}. Send a smaller image or "
                'detail "low", or start with a larger --max-num-batched-tokens or with '
                "--enable-chunked-prefill.",
                param,
            )

    def _expand(self, text: str, layouts: list[AnyImageLayout]) -> str:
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
