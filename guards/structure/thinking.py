"""Tells from the prompt whether the reply may begin with a thought."""

from collections.abc import Set

from ...contract.structure import Thinking

MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


def expected_thinking(template: str, prompt_text: str, added_tokens: Set[str]) -> Thinking | None:
    for opener, closer in MARKERS:
        if opener not in template and closer not in template:
            continue
        opened_at, closed_at = prompt_text.rfind(opener), prompt_text.rfind(closer)
        last = max(opened_at, closed_at)
        since = prompt_text[last:]
        # Some added token stands between any two turns. A marker that the user typed is in an earlier one.
        if last >= 0 and not any(token in since for token in added_tokens - {opener, closer}):
            return Thinking(opener, closer, is_open=True) if opened_at > closed_at else None
        if opener in added_tokens:
            return Thinking(opener, closer, is_open=False)
    return None
