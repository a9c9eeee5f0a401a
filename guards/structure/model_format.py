"""One model's formats of thought and calls, with the special tokens that its tokenizer has for them."""

from functools import cache

import msgspec
from tokenizers import Tokenizer

from ...contract.formats import BARE, HERMES
from ...contract.model import Vocabulary
from ...contract.structure import CallFormat, Channels, ReplyFormat, Thinking
from . import detection


class ModelFormat:
    def __init__(
        self,
        vocabulary: Vocabulary,
        tokenizer: Tokenizer,
        template: str,
        tool_call_parser: str | None,
        reasoning_parser: str | None,
    ) -> None:
        self.entry = detection.find_format(template, tool_call_parser, reasoning_parser)
        self._thoughts = detection.find_thoughts(template, reasoning_parser)
        self._is_thought_chosen = reasoning_parser is not None
        added = (token.content for token in tokenizer.get_added_tokens_decoder().values())
        self._added_tokens = {text for text in added if len(text.strip()) > 2}
        described = repr(
            (self.entry or HERMES, [(thought.opener, thought.closer) for thought in self._thoughts])
        )
        spellings = {
            vocabulary.spell(token_id).decode(errors="replace"): token_id
            for token_id in sorted(vocabulary.special_ids)
            if token_id < vocabulary.num_sampleable
        }
        self._special_ids = {
            text: token_id for text, token_id in spellings.items() if text and text in described
        }
        # A grammar never names an end token: the sampler allows those wherever the reply may end.
        self.marker_ids = {
            text: token_id
            for text, token_id in self._special_ids.items()
            if token_id not in vocabulary.end_ids
        }
        self.calls_in_text = cache(self._calls_in_text)

    def calls(self, *, needs_call: bool) -> CallFormat:
        if self.entry:
            return self.entry.calls
        return BARE if needs_call else HERMES

    def _calls_in_text(self, *, needs_call: bool) -> CallFormat:
        """How to show a call within a message, where a special token would turn into mere text."""
        calls = self.calls(needs_call=needs_call)
        for option in (calls, msgspec.structs.replace(calls, may_be_bare=True)):
            example = option.spell("NAME", '{"key": "value"}')
            if "NAME" in example and not any(token in example for token in self._special_ids):
                return option
        return BARE

    def frame(self, prompt_text: str | None) -> Thinking | Channels | None:
        """How a reply to this prompt sets its thought apart. A plain completion has no prompt text."""
        if not prompt_text:
            return None
        if self.entry and self.entry.channels:
            return detection.expected_channels(self.entry.channels, prompt_text)
        return detection.expected_thinking(
            self._thoughts, prompt_text, self._added_tokens, is_chosen=self._is_thought_chosen
        )

    def reply_format(self, frame: Thinking | Channels | None, calls: CallFormat | None) -> ReplyFormat:
        described = repr(
            (frame, calls and msgspec.structs.replace(calls, names=frozenset(), argument_types={}))
        )
        visible = {text: token_id for text, token_id in self._special_ids.items() if text in described}
        thinking, channels = (None, frame) if isinstance(frame, Channels) else (frame, None)
        return ReplyFormat(frozenset(visible.values()), thinking, calls, channels, tuple(visible))
