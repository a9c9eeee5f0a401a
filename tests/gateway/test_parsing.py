import subprocess
import sys
import time

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selfright.contract.structure import CallFormat, ReplyFormat, Thinking, ToolCall
from selfright.gateway.replies.parsing import CallArguments, CallStart, Content, Reasoning, ReplyParser
from support.structure import Reply, parse

NAMES = frozenset({"f", "g"})
HERMES = CallFormat(NAMES, "<tool_call>", "</tool_call>")
LLAMA = CallFormat(NAMES, "<|python_tag|>", may_be_bare=True)
MISTRAL = CallFormat(NAMES, "[TOOL_CALLS]")
MAY_THINK = Thinking("<think>", "</think>", is_open=False)
IS_THINKING = Thinking("<think>", "</think>", is_open=True)

ARGUMENTS = r'{"s": "}\"</tool_call>\\", "n": [1.50, {}]}'
F, G = ToolCall("f", ARGUMENTS), ToolCall("g", "{}")
CALL_F, CALL_G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'


def enforced(call_format):
    return msgspec.structs.replace(call_format, is_enforced=True)


@pytest.mark.parametrize("is_enforced", [False, True])
@pytest.mark.parametrize(
    ("call_format", "text", "content"),
    [
        (HERMES, f"<tool_call>\n{CALL_F}\n</tool_call>\n<tool_call>\n{CALL_G}\n</tool_call>\n", ""),
        (HERMES, f"Look: <tool_call>{CALL_F}</tool_call> and <tool_call>{CALL_G}", "Look: and "),
        (LLAMA, f"{CALL_F}; {CALL_G}".replace("arguments", "parameters"), ""),
        (LLAMA, f"<|python_tag|>{CALL_F}\n{CALL_G}", ""),
        (MISTRAL, f" [TOOL_CALLS] [{CALL_F}, {CALL_G}]", ""),
        (MISTRAL, f"Sure.[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{{}}", "Sure."),
    ],
)
def test_parallel_calls_are_read_in_each_format(call_format, text, content, is_enforced):
    reply_format = ReplyFormat(calls=enforced(call_format) if is_enforced else call_format)
    reply = parse(reply_format, [text])
    assert (" ".join(reply.content.split()), reply.calls) == (content.strip(), (F, G))
    assert parse(reply_format, list(text)) == reply


@pytest.mark.parametrize(
    "call", ['{"arguments": {}, "name": "g", "id": "x"}', '{"name": "g"}', '{"name": "g", "arguments": "{}"}']
)
def test_a_free_model_may_vary_the_call(call):
    assert parse(ReplyFormat(calls=HERMES), [f"<tool_call>{call}</tool_call>"]) == Reply(calls=(G,))


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (HERMES, "a <tool_ca"),
        (HERMES, " <tool_call> is a tag"),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"cut": "sho'),
        (HERMES, "<tool_call>" + "[" * 5000 + "]" * 5000),
        (HERMES, CALL_G),
        (LLAMA, '\n{"name": "f"} is my answer'),
        (LLAMA, "<|python_tag|>print(1)"),
        (MISTRAL, "[TOOL_CALLS] []"),
        (MISTRAL, "[TOOL_CALLS]f is a letter"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_text_that_only_looked_like_a_call_is_content(call_format, text):
    assert parse(ReplyFormat(calls=call_format), list(text)) == Reply(text)


def test_a_broken_call_does_not_swallow_the_next():
    broken = '<tool_call>{"name": "f", "arguments": {</tool_call>'
    assert parse(ReplyFormat(calls=HERMES), [f"{broken}<tool_call>{CALL_G}"]) == Reply(broken, (G,))


def test_enforced_arguments_and_ordinary_text_stream_at_once():
    parser = ReplyParser(ReplyFormat(thinking=MAY_THINK, calls=enforced(HERMES)))
    assert parser.feed("<think>\nHm") == [Reasoning("Hm")]
    assert parser.feed("</think>\n\nSo <") == [Content("So ")]
    assert parser.feed('tool_call>{"name": "f", "arguments": {"a') == [
        CallStart(0, "f"),
        CallArguments(0, '{"a'),
    ]
    assert parser.feed('": 1}}') == [CallArguments(0, '": 1}')]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("thinking", "text", "reply"),
    [
        (MAY_THINK, "\n<think>\nwhy\n</think>\n\n so", Reply(" so", reasoning="why\n")),
        (MAY_THINK, " no <think>x</think>", Reply(" no <think>x</think>")),
        (MAY_THINK, "<thin", Reply("<thin")),
        (IS_THINKING, "why</think>so</think>", Reply("so</think>", reasoning="why")),
        (IS_THINKING, "cut </thi", Reply(reasoning="cut </thi")),
    ],
)
def test_thinking_is_split_from_the_answer(thinking, text, reply):
    assert parse(ReplyFormat(thinking=thinking), list(text)) == reply


FRAGMENTS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<|python_tag|>",
        "[TOOL_CALLS]",
        "[ARGS]",
        "<think>",
        "</think>",
        "<to",
    ),
    *(CALL_F, CALL_G, CALL_F[:33], '{"name": "f", ', "{}", *'{}[]"\\,; \nfé'),
]
FORMATS = st.builds(
    ReplyFormat,
    visible_token_ids=st.just(frozenset()),
    thinking=st.sampled_from([None, None, MAY_THINK, IS_THINKING]),
    calls=st.sampled_from([None, HERMES, LLAMA, MISTRAL, *map(enforced, (HERMES, LLAMA, MISTRAL))]),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(FORMATS, st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.integers(2, 9))
def test_the_result_does_not_depend_on_the_cuts_and_no_text_is_lost(reply_format, text, size):
    whole = parse(reply_format, [text])
    assert parse(reply_format, list(text)) == whole
    assert parse(reply_format, [text[at : at + size] for at in range(0, len(text), size)]) == whole
    if not whole.calls and not reply_format.thinking:
        assert whole.content == text


@pytest.mark.parametrize(
    ("start", "repeated"), [("", " "), ("", "<tool_call>"), ('<tool_call>{"a": "', "x"), ("<tool_call>", "[")]
)
def test_time_is_linear(start, repeated):
    def seconds(count):
        start_s = time.thread_time()
        parse(ReplyFormat(thinking=MAY_THINK, calls=HERMES), [start, *[repeated] * count])
        return time.thread_time() - start_s

    assert seconds(16_000) < 40 * seconds(1000) + 0.02


def test_the_parser_brings_no_heavy_library_into_the_gateway():
    code = "import sys, selfright.gateway.replies.parsing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "llguidance", "jsonschema"}.intersection(modules)
