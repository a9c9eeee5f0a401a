"""Tells from the prompt whether the reply may begin with a thought."""

from collections.abc import Iterable

from ...contract.structure import Thinking

MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def expected_thinking(template: str, prompt_text: str, turn_markers: Iterable[str]) -> Thinking | None:
    """`turn_markers` are the tokenizer's added tokens, some of which stand between any two turns."""
    for opener, closer in MARKERS:
        if opener not in template and closer not in template:
            continue
        opened_at, closed_at = prompt_text.rfind(opener), prompt_text.rfind(closer)
        last = max(opened_at, closed_at)
        since = prompt_text[last:]
        # A marker in an earlier turn, such as one that the user typed, says nothing about this turn.
        if last < 0 or any(marker in since for marker in turn_markers if marker not in (opener, closer)):
            return Thinking(opener, closer, is_open=False)
        return Thinking(opener, closer, is_open=True) if opened_at > closed_at else None
    return None
