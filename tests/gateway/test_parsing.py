import json
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selfright.contract.formats import FORMATS
from selfright.contract.structure import ReplyFormat, Thinking, ToolCall
from selfright.gateway.replies.parsing import CallArguments, CallStart, Content, Reasoning, ReplyParser
from selfright.gateway.replies.parsing.reader import TextReader
from support.structure import Reply, parse


def offered(entry, **fields):
    types = {"f": {"s": frozenset({"string"}), "n": frozenset({"array"})}}
    calls = msgspec.structs.replace(entry.calls, names=frozenset({"f", "g"}), argument_types=types, **fields)
    return ReplyFormat(calls=calls, channels=entry.channels)


# Of entries that share a name, the last is taken.
BY_NAME = {name: offered(entry) for entry in FORMATS for name in entry.parsers}
HERMES, LLAMA, MISTRAL, XML = (
    BY_NAME[name].calls for name in ("hermes", "llama3_json", "mistral", "qwen3_xml")
)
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
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 5000 + "]" * 5000),
        (HERMES, f"{CALL_G} is how to call it"),
        (HERMES, f"Write this:\n```json\n{CALL_G}\n```"),
        (HERMES, CALL_G.replace('"g"', '"unknown"')),
        (HERMES, "```python\nprint(1)\n```\n"),
        (XML, "<function=unknown></function>"),
        (BY_NAME["pythonic"].calls, "[print(1)]"),
        *((BY_NAME[name].calls, "F (in degrees) is a scale") for name in ("pythonic", "lfm2", "olmo3")),
        (BY_NAME["glm45"].calls, "F\n"),
        (BY_NAME["glm45"].calls, "Use <tool_call> tags."),
        (LLAMA, '\n{"name": "f"} is my answer'),
        (LLAMA, "<|python_tag|>print(1)"),
        (MISTRAL, "[TOOL_CALLS] []"),
        (MISTRAL, "[TOOL_CALLS]f is a letter"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_text_that_only_looked_like_a_call_is_content(call_format, text):
    assert parse(ReplyFormat(calls=call_format), list(text)) == Reply(text)


XML_F = "<function=f>\n<parameter=s>\n007\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("parser", "text", "arguments"),
    [
        ("hermes", '{"name": "f", "arguments": {"s": "007"}}', {"s": "007"}),
        ("hermes", '\n```json\n[{"name": "f", "parameters": {"s": "007"}}]\n```\n', {"s": "007"}),
        ("hermes", '{"type": "function", "function": {"name": "f", "arguments": "{}"}}', {}),
        ("hermes", "<tool_call>{'name': 'functions.F', 'arguments': {'s': None,}}</tool_call>", {"s": None}),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"s": "a\n"b" \\d"</tool_call>',
            {"s": 'a\n"b" \\d'},
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": [NaN]', {"n": ["NaN"]}),
        ("qwen3_xml", XML_F + "\n</tool_call>", {"s": "007"}),
        ("qwen3_xml", f"<tool_call>{XML_F.replace('</parameter>', '')}</tool_call>", {"s": "007\n"}),
        ("qwen3_xml", XML_F.replace("007", "</parameter> x"), {"s": "</parameter> x"}),
        ("qwen3_xml", XML_F.replace("=s>", "=other>").replace("007", "[1, 2]"), {"other": [1, 2]}),
        ("qwen3_xml", XML_F.replace("=s>", "=other>").replace("007", "[1] a"), {"other": "[1] a"}),
        ("qwen3_xml", '<tool_call>{"name": "f", "arguments": {"s": "007"}}</tool_call>', {"s": "007"}),
        ("qwen3_xml", XML_F.replace("=s>", "=other>").replace("007", "none"), {"other": "none"}),
        ("qwen3_xml", XML_F.replace("=s>", "=other>").replace("007", "None"), {"other": None}),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', {}),
        ("hermes", '{"tool_name": "f", "input": {"s": ""}}', {"s": ""}),
        ("olmo3", 'f(s="""g("a", 1)\n"b"""", t="")', {"s": 'g("a", 1)\n"b"', "t": ""}),
        ("lfm2", "[f(s='\\x41', n=(1, True))]", {"s": "A", "n": [1, True]}),
        ("gemma4", '<|tool_call>call:f{s: "007", city: Oslo}<tool_call|>', {"s": "007", "city": "Oslo"}),
    ],
)
def test_a_near_miss_whose_meaning_is_plain_is_a_call(parser, text, arguments):
    reply = parse(BY_NAME[parser], list(text))
    assert (reply.content, [(call.name, json.loads(call.arguments)) for call in reply.calls]) == (
        "",
        [("f", arguments)],
    )


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"s": "007"}}]'),
        ("granite", '<tool_call>[{"arguments": {"s": "007"}, "name": "f"}]'),
        ("llama4_pythonic", '<|python_start|>[f(s="007")]<|python_end|>'),
        ("minimax", '<tool_calls>\n{"name": "f", "arguments": {"s": "007"}}\n</tool_calls>'),
        (
            "minimax_m2",
            '<minimax:tool_call>\n<invoke name="f">\n<parameter name="s">007</parameter>'
            "\n</invoke>\n</minimax:tool_call>",
        ),
        (
            "seed_oss",
            "<seed:tool_call>\n<function=f>\n<parameter=s>007</parameter>\n</function>\n</seed:tool_call>",
        ),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:12"
            '<|tool_call_argument_begin|>{"s": "007"}<|tool_call_end|><|tool_calls_section_end|>',
        ),
        ("openai", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "007"}'),
        ("openai", '<|channel|>analysis to=functions.f code<|message|>{"s": "007"}<|call|>'),
    ],
)
def test_formats_without_a_published_template_at_hand(parser, text):
    assert parse(BY_NAME[parser], list(text)) == Reply(calls=(ToolCall("f", '{"s": "007"}'),))


def test_an_escape_of_half_a_surrogate_pair_stays_an_escape():
    text = XML_F.replace("=s>", "=other>").replace("007", r'["\ud83d"]')
    assert parse(BY_NAME["qwen3_xml"], [text]).calls == (ToolCall("f", r'{"other": ["\ud83d"]}'),)


def written(entry, name, arguments):
    header = entry.channels.calls[0].replace("$name", name) if entry.channels else ""
    return header + msgspec.structs.replace(entry.calls, may_be_bare=False).spell(name, json.dumps(arguments))


each_format = pytest.mark.parametrize("entry", FORMATS, ids=lambda entry: entry.parsers[0])


@each_format
def test_a_tagged_call_to_a_tool_that_was_not_offered_is_a_call(entry):
    assert parse(offered(entry), [written(entry, "other", {})]) == Reply(calls=(ToolCall("other", "{}"),))


@each_format
@pytest.mark.parametrize("needs_call", [False, True])
def test_a_call_that_is_cut_anywhere_is_never_content(entry, needs_call):
    reply_format = offered(entry, needs_call=needs_call, is_enforced=needs_call)
    text = written(entry, "f", {"s": "007", "n": [True]})
    (whole,) = parse(reply_format, [text]).calls
    # Without a grammar, half an opener may as well be text.
    for length in range(0 if needs_call else len(entry.calls.opener), len(text)):
        reply = parse(reply_format, [text[:length]], is_cut=True)
        assert reply == parse(reply_format, [text[:length]], is_cut=True, is_streamed=False)
        assert reply.content == ""
        assert all(
            call.name == "f" and whole.arguments[:8].startswith(call.arguments[:8]) for call in reply.calls
        )


@each_format
@pytest.mark.parametrize("arguments", [{"s": "x" * 50}, {"n": ["x" * 50]}], ids=["string", "nested"])
def test_a_long_argument_streams_without_a_grammar(entry, arguments):
    text = written(entry, "f", arguments)
    start, begun = ReplyParser(offered(entry)).feed(text[: text.index("x" * 50) + 40])
    assert start == CallStart(0, "f")
    assert begun.text.endswith("x" * 40)


@pytest.mark.parametrize(
    ("text", "is_cut", "reply"),
    [
        (f"Hm.\n<tool_call>{CALL_G}</tool_call>\n", False, Reply(calls=(G,), reasoning="Hm.")),
        (
            f"<tool_call>{CALL_G}</tool_call>?</think>No.",
            False,
            Reply("No.", (), f"<tool_call>{CALL_G}</tool_call>?"),
        ),
        (f"<tool_call>{CALL_G}</tool_call> or", True, Reply(reasoning=f"<tool_call>{CALL_G}</tool_call> or")),
        ("Use <tool_call> here", False, Reply(reasoning="Use <tool_call> here")),
    ],
    ids=["never closed", "closed", "cut", "mentioned"],
)
def test_a_call_in_a_thought_counts_if_the_model_ends_there(text, is_cut, reply):
    assert parse(ReplyFormat(thinking=IS_THINKING, calls=HERMES), list(text), is_cut=is_cut) == reply


def test_channels_may_alternate():
    messages = ("analysis<|message|>A", "commentary<|message|>B", "analysis<|message|>C", "final<|message|>D")
    text = "<|end|><|start|>assistant".join(f"<|channel|>{message}" for message in messages)
    parser = ReplyParser(BY_NAME["openai"])
    assert parser.feed(text) + parser.finish() == [Reasoning("A"), Content("B"), Reasoning("C"), Content("D")]


@pytest.mark.parametrize(
    ("reply_format", "text"),
    [
        (ReplyFormat(thinking=MAY_THINK), "<think>The Question: is easy.</think>\n\nFour.Question: more"),
        (
            BY_NAME["openai"],
            "<|channel|>analysis<|message|>The Question: is easy.<|end|><|start|>assistant"
            "<|channel|>final<|message|>Four.Question: more",
        ),
    ],
)
def test_stop_strings_see_neither_the_thought_nor_its_markers(reply_format, text):
    reply = parse(reply_format, list(text), stops=("Question:", "\n", "think", "assistant", "easy.Four"))
    assert reply == Reply("Four.", reasoning="The Question: is easy.")


def test_a_stop_string_may_be_a_marker_of_calls():
    reply_format = ReplyFormat(calls=HERMES, special_tokens=("<tool_call>", "</tool_call>"))
    text = f"<tool_call>{CALL_G}</tool_call>" * 2
    assert parse(reply_format, [text], stops=("</tool_call>",)) == Reply(calls=(G,))


def test_text_that_spells_a_special_token_is_no_marker():
    parser = ReplyParser(
        ReplyFormat(thinking=IS_THINKING, calls=HERMES, special_tokens=("</think>", "<tool_call>"))
    )
    spelled = f"<tool_call>{CALL_G}"
    pieces = parser.feed("a</think>b" + parser.markers.stand_ins["</think>"] + spelled) + parser.finish()
    assert pieces == [Reasoning("a</think>b"), Content(spelled)]


def test_a_broken_call_is_noted_and_does_not_swallow_the_next():
    parser = ReplyParser(ReplyFormat(calls=HERMES))
    pieces = (
        parser.feed(f'<tool_call>{{"name": "f", "arguments": {{1 2</tool_call><tool_call>{CALL_G}')
        + parser.finish()
    )
    assert pieces[2:] == [CallStart(1, "g"), CallArguments(1, "{}")]
    assert parser.has_broken_call


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", 'So:\n<tool_call>{"name": "f", "arguments": {"n": 1 + 2}}</tool_call>'),
        ("llama3_json", '{"name": "f", "parameters": {"n": <a number>}}'),
        ("qwen3_xml", "<tool_call><function=f><parameter=s>never closed"),
        ("lfm2", "<|tool_call_start|>[f(1)]<|tool_call_end|>"),
    ],
)
def test_a_broken_call_is_content_if_the_reply_is_not_streamed(parser, text):
    assert parse(BY_NAME[parser], list(text), is_streamed=False) == Reply(text)


@pytest.mark.parametrize(
    ("parser", "kept", "stop", "is_call"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": [1,', "\n", False),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1', "00", False),
        ("glm45", "<tool_call>f", "\n", False),
        ("glm45", "<tool_call>f", "</tool_call>", True),
        ("qwen3_xml", XML_F.removesuffix("</function>"), "</function>", True),
    ],
)
def test_a_call_that_a_stop_string_interrupts_is_not_completed(parser, kept, stop, is_call):
    reply = parse(BY_NAME[parser], list(kept + stop), stops=(stop,), is_streamed=False)
    assert (reply.content, len(reply.calls)) == (("", 1) if is_call else (kept, 0))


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
        (MAY_THINK, "\n<think>\nwhy\n</think>\n\n so", Reply(" so", reasoning="why")),
        (MAY_THINK, " no <think>x</think>", Reply(" no <think>x</think>")),
        (MAY_THINK, "<thin", Reply("<thin")),
        (IS_THINKING, "why</think>so</think>", Reply("so</think>", reasoning="why")),
        (IS_THINKING, "cut </thi", Reply(reasoning="cut </thi")),
    ],
)
def test_thinking_is_split_from_the_answer(thinking, text, reply):
    assert parse(ReplyFormat(thinking=thinking), list(text)) == reply


def fragments(entry):
    """Parts of a reply in this format, and characters that matter to some format."""
    call = written(entry, "f", {"s": "a\n", "n": [1, {"é": None}]})
    channels = (
        [*entry.channels.ends, entry.channels.start, entry.channels.thought, *entry.channels.texts]
        if entry.channels
        else []
    )
    cuts = range(3, len(call), 11)
    parts = [call, call, CALL_G, *(call[:at] for at in cuts), *(call[at:] for at in cuts), *channels]
    return [*parts, "<think>", "</think>", "```", *'{}[]"\\,; \nfé']


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(FORMATS), st.sampled_from([None, None, MAY_THINK, IS_THINKING]), st.booleans(), st.data()
)
def test_the_result_does_not_depend_on_the_cuts_and_no_text_is_lost(entry, thinking, is_cut, data):
    reply_format = msgspec.structs.replace(
        offered(entry, is_enforced=data.draw(st.booleans())), thinking=thinking
    )
    text = "".join(data.draw(st.lists(st.sampled_from(fragments(entry)), max_size=8)))
    whole = parse(reply_format, [text], is_cut=is_cut)
    for size in (1, data.draw(st.integers(2, 9))):
        assert (
            parse(reply_format, [text[at : at + size] for at in range(0, len(text), size)], is_cut=is_cut)
            == whole
        )
    if not (whole.calls or thinking or entry.channels or is_cut):
        assert whole.content == text
    parser = ReplyParser(reply_format)
    parser.feed(text), parser.finish(is_cut=is_cut)
    assert parser.has_broken_call or all(isinstance(json.loads(call.arguments), dict) for call in whole.calls)
    unstreamed = parse(reply_format, [text], is_cut=is_cut, is_streamed=False)
    assert unstreamed == parse(reply_format, list(text), is_cut=is_cut, is_streamed=False)
    assert parser.has_broken_call or unstreamed == whole


LINE = "x" * 998 + '"\n'
LONG_REPLIES = {
    **{
        name: (BY_NAME[name], written(next(e for e in FORMATS if name in e.parsers), "f", {"s": LINE * 1000}))
        for name in ("hermes", "qwen3_xml", "olmo3", "openai")
    },
    "gemma4": (BY_NAME["gemma4"], f'<|tool_call>call:f{{s:<|"|>{LINE * 1000}<|"|>}}'),
    "untagged": (BY_NAME["hermes"], json.dumps({"arguments": {"s": LINE * 1000}, "name": "f"}) + " no"),
    "in a thought": (ReplyFormat(thinking=IS_THINKING, calls=XML), XML_F.replace("007", LINE * 1000)),
    "spaces": (ReplyFormat(thinking=MAY_THINK, calls=HERMES), " " * 1_000_000),
    "openers": (BY_NAME["hermes"], '<tool_call>{"arguments": "' * 2000),
}


@pytest.mark.parametrize("case", LONG_REPLIES)
def test_each_character_is_handled_a_few_times_at_most(case, monkeypatch):
    reply_format, text = LONG_REPLIES[case]
    sizes, advance, extend = [], TextReader._advance, TextReader.extend

    def counted_advance(reader, length):
        sizes.append(length)
        return advance(reader, length)

    def counted_extend(reader, more):
        extend(reader, more)
        sizes.append(len(reader._text))

    monkeypatch.setattr(TextReader, "_advance", counted_advance)
    monkeypatch.setattr(TextReader, "extend", counted_extend)
    parse(reply_format, [text[at : at + 200] for at in range(0, len(text), 200)])
    assert len(text) <= sum(sizes) <= 16 * len(text)


def test_the_parser_brings_no_heavy_library_into_the_gateway():
    code = "import sys, selfright.gateway.replies.parsing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "llguidance", "jsonschema"}.intersection(modules)
