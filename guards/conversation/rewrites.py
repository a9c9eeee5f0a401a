"""Other ways to write a conversation, for templates that refuse or drop a part of it. None loses any text."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count, groupby, takewhile
from typing import Any

from ..text.template import Turn
from .turns import text_part

Parts = list[dict[str, Any]]

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[dict[str, Any]] | None
    spell_call: Callable[[str, str], str]  # from a name and JSON arguments, as the model should write it
    needs_call: bool = False


Rewrite = Callable[[Chat], Chat]


def _of_turns(rewrite: Callable[[list[Turn]], list[Turn]]) -> Rewrite:
    return lambda chat: replace(chat, turns=rewrite(chat.turns))


def _of_each_turn(rewrite: Callable[[Turn], list[Turn]]) -> Rewrite:
    return _of_turns(lambda turns: [made for turn in turns for made in rewrite(turn)])


@_of_each_turn
def arguments_as_text(turn: Turn) -> list[Turn]:
    calls = [
        call | {"function": call["function"] | {"arguments": _as_json(call["function"]["arguments"])}}
        for call in turn.get("tool_calls", ())
    ]
    return [turn | {"tool_calls": calls} if calls else turn]


@_of_each_turn
def null_beside_calls(turn: Turn) -> list[Turn]:
    """DeepSeek's older templates write calls only where the content is null."""
    has_only_calls = "tool_calls" in turn and all(part.get("text") == "" for part in turn["content"])
    return [turn | {"content": None} if has_only_calls else turn]


@_of_each_turn
def short_call_ids(turn: Turn) -> list[Turn]:
    """Mistral's older templates take only nine letters and digits."""

    def short(call_id: str) -> str:
        return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_calls" in turn:
        return [turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}]
    return [turn | {"tool_call_id": short(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn]


@_of_turns
def named_call_ids(turns: list[Turn]) -> list[Turn]:
    """Kimi's models write functions.NAME:NUMBER, and their templates expect that as the call's id."""
    numbers, new_ids, made = count(), {}, []
    for turn in turns:
        calls = []
        for call in turn.get("tool_calls", ()):
            new_ids[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
            calls.append(call | {"id": new_ids[call["id"]]})
        if turn.get("tool_call_id") in new_ids:
            turn = turn | {"tool_call_id": new_ids[turn["tool_call_id"]]}
        made.append(turn | {"tool_calls": calls} if calls else turn)
    return made


@_of_each_turn
def text_parts_joined(turn: Turn) -> list[Turn]:
    return [turn | {"content": _joined([[part] for part in turn["content"]], "\n")}]


@_of_each_turn
def empty_turns_filled(turn: Turn) -> list[Turn]:
    is_empty = "tool_calls" not in turn and not any(
        part.get("text", "image").strip() for part in turn["content"]
    )
    return [turn | {"content": [text_part("(empty)")]} if is_empty else turn]


@_of_each_turn
def text_apart_from_calls(turn: Turn) -> list[Turn]:
    if "tool_calls" not in turn or not any(part.get("text") != "" for part in turn["content"]):
        return [turn]
    # The thought stays with the calls, which is where gpt-oss's template reads it.
    return [{"role": "assistant", "content": turn["content"]}, turn | {"content": []}]


@_of_turns
def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its own result."""
    made: list[Turn] = []
    later_calls: list[dict[str, Any]] = []  # the next one is last
    for turn in [*turns, {}]:
        while later_calls and turn.get("tool_call_id") != made[-1].get("tool_calls", [{"id": 0}])[0]["id"]:
            made.append({"role": "assistant", "content": [], "tool_calls": [later_calls.pop()]})
        if calls := turn.get("tool_calls"):
            turn, later_calls = turn | {"tool_calls": calls[:1]}, calls[:0:-1]
        made.append(turn)
    return made[:-1]


@_of_turns
def result_images_from_user(turns: list[Turn]) -> list[Turn]:
    made: list[Turn] = []
    for role, group in groupby(turns, key=lambda turn: turn["role"]):
        images: Parts = []
        for turn in group:
            if role == "tool" and (found := [part for part in turn["content"] if part["type"] == "image"]):
                images += found
                note = text_part("(image, shown below)")
                turn = turn | {"content": [note if "text" not in part else part for part in turn["content"]]}
            made.append(turn)
        if images:
            made.append({"role": "user", "content": images})
    return made


@_of_turns
def one_system_turn(turns: list[Turn]) -> list[Turn]:
    """Later instructions stay in their place, as the user's. Moving them up would spoil the cache."""
    first = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[len(first) :]]
    return [_merged(first), *rest] if first else rest


@_of_turns
def no_system_turn(turns: list[Turn]) -> list[Turn]:
    made: list[Turn] = []
    for is_callers, group in groupby(turns, key=lambda turn: turn["role"] in ("system", "user")):
        run = list(group)
        has_system = is_callers and any(turn["role"] == "system" for turn in run)
        made += [_merged(run) | {"role": "user"}] if has_system else run
    return made


@_of_turns
def roles_alternating(turns: list[Turn]) -> list[Turn]:
    made: list[Turn] = []
    for role, group in groupby(turns, key=lambda turn: turn["role"]):
        before = made[-1]["role"] if made else "system"
        if (before, role) == ("tool", "user"):
            made.append({"role": "assistant", "content": [text_part("Understood.")]})
        elif (before, role) == ("system", "assistant"):
            made.append({"role": "user", "content": [text_part("Begin.")]})
        run = list(group)
        can_merge = role != "tool" and not any("tool_calls" in turn for turn in run[:-1])
        made += [_merged(run)] if can_merge else run
    return made


def calls_as_text(chat: Chat) -> Chat:
    """Calls become the assistant's text and results the user's."""

    def plain(turn: Turn) -> Turn:
        if turn["role"] == "tool":
            heading = text_part(f"Result of {turn.get('name', 'the function')}:")
            return {"role": "user", "content": _joined([[heading], turn["content"]], "\n")}
        functions = (call["function"] for call in turn.get("tool_calls", ()))
        calls = [
            [text_part(chat.spell_call(each["name"], _as_json(each["arguments"])))] for each in functions
        ]
        return _without(turn, "tool_calls") | {"content": _joined([turn["content"], *calls], "\n")}

    made: list[Turn] = []
    # Many templates insist that user and assistant take turns.
    for _, group in groupby(chat.turns, key=lambda turn: turn["role"].replace("tool", "user")):
        run = list(group)
        is_rewritten = any(turn["role"] == "tool" or "tool_calls" in turn for turn in run)
        made += [_merged(list(map(plain, run)))] if is_rewritten else run
    return replace(chat, turns=made)


def tools_as_text(chat: Chat) -> Chat:
    """Adds no system turn of its own: some templates forbid one, or forbid it beside an image."""
    if not chat.tools:
        return chat
    lines = (
        "You can call these functions:",
        *(_as_json(tool["function"]) for tool in chat.tools),
        "Write a call like this:",
        chat.spell_call("function_name", '{"argument_name": "value"}'),
        "Reply with a call." if chat.needs_call else "If no function helps, answer in plain text.",
    )
    description, (first, *rest) = [text_part("\n".join(lines))], chat.turns
    if first["role"] == "system":
        opening = [first | {"content": _joined([first["content"], description], "\n\n")}]
    elif first["role"] == "user":
        opening = [first | {"content": _joined([description, first["content"]], "\n\n")}]
    else:
        opening = [{"role": "user", "content": description}, first]
    return replace(chat, turns=opening + rest, tools=None)


# Forms of a call that one template needs and another refuses.
CALL_FORMS = (arguments_as_text, short_call_ids, null_beside_calls)
# From the smallest change to the largest. Each only makes a conversation plainer, so they can be combined.
SIMPLIFICATIONS = (
    text_parts_joined,
    empty_turns_filled,
    one_system_turn,
    one_call_a_turn,
    text_apart_from_calls,
    result_images_from_user,
    roles_alternating,
    tools_as_text,
    no_system_turn,
    calls_as_text,
)
_ORDER_OF_USE = (
    text_parts_joined,
    empty_turns_filled,
    calls_as_text,
    result_images_from_user,
    tools_as_text,
    one_system_turn,
    no_system_turn,
    one_call_a_turn,
    roles_alternating,
    text_apart_from_calls,
    named_call_ids,
    *CALL_FORMS,
)


def rewritten(chat: Chat, rewrites: frozenset[Rewrite]) -> Chat:
    for rewrite in _ORDER_OF_USE:
        if rewrite in rewrites:
            chat = rewrite(chat)
    return chat


def _merged(turns: list[Turn]) -> Turn:
    fields = {name: value for turn in turns for name, value in turn.items()}
    return fields | {"content": _joined([turn["content"] for turn in turns], "\n\n")}


def _joined(contents: list[Parts], gap: str) -> Parts:
    """One content, in which the gap stands where one's text meets the next one's."""
    runs: list[Parts] = []
    for content in contents:
        for place, part in enumerate(part for part in content if part.get("text") != ""):
            if place == 0 and runs and runs[-1][-1]["type"] == part["type"] == "text":
                runs[-1].append(part)
            else:
                runs.append([part])
    return [text_part(gap.join(part["text"] for part in run)) if len(run) > 1 else run[0] for run in runs]


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
