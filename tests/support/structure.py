"""A guard, a grammar runtime and a reply parser joined as the server joins them, with no model between."""

import functools
import itertools
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tokenizers import Tokenizer

from selfright.contract.structure import ReplyFormat, ToolCall
from selfright.engine.planning.files import find_config_files
from selfright.engine.sampling.grammar import GrammarError, GrammarRuntime
from selfright.gateway.replies.parsing import CallArguments, CallStart, Content, Reasoning, ReplyParser
from selfright.guards.apis.structure_fields import ToolFields
from selfright.guards.structure import Structure, StructureGuard
from selfright.guards.text.vocabulary import read_vocabulary
from support.checkpoints import checkpoint


class Reply(NamedTuple):
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""


def parse(
    reply_format: ReplyFormat, chunks: list[str], *, is_cut: bool = False, stops=(), **options
) -> Reply:
    """A special token counts as one wherever it is spelled, so cuts fall only around it."""
    parser = ReplyParser(reply_format, stops, **options)
    marked = parser.markers.as_tokens("".join(chunks))
    if parser.markers.stand_ins:
        ends = itertools.accumulate(len(parser.markers.as_tokens(chunk)) for chunk in chunks)
        chunks = [marked[start:end] for start, end in itertools.pairwise([0, *ends])]
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish(is_cut=is_cut)
    starts = [piece for piece in pieces if isinstance(piece, CallStart)]
    assert [start.index for start in starts] == list(range(len(starts)))

    def text(kind: type, index: int | None = None) -> str:
        return "".join(p.text for p in pieces if isinstance(p, kind) and getattr(p, "index", None) == index)

    calls = tuple(ToolCall(start.name, text(CallArguments, start.index)) for start in starts)
    return Reply(text(Content), calls, text(Reasoning))


class Rig:
    def __init__(
        self,
        tokenizer: Tokenizer,
        end: str,
        num_logits: int,
        template: str | None,
        parser: str | None,
        reasoning_parser: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.end_id = tokenizer.token_to_id(end)
        self.vocabulary = read_vocabulary(
            tokenizer, end_ids=[self.end_id], marker_ids=[], num_embeddings=1 << 20, num_logits=num_logits
        )
        self.guard = StructureGuard(self.vocabulary, tokenizer, template, parser, reasoning_parser)
        self.runtime = GrammarRuntime(self.vocabulary, tokenizer)

    def plan(self, prompt_text: str | None = "Hi", **fields: Any) -> Structure:
        """Through msgpack, as between processes."""
        structure = self.guard.plan(ToolFields.model_validate(fields), prompt_text)
        return msgspec.msgpack.decode(msgspec.msgpack.encode(structure), type=Structure)

    def encode(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts first."""
        token_ids = self.tokenizer.encode("\x02" + text, add_special_tokens=False).ids
        return token_ids[[self.vocabulary.spell(token_id) for token_id in token_ids].index(b"\x02") + 1 :]

    def allows(self, structure: Structure, text: str) -> bool:
        """Whether a reply can be this text and then end."""
        try:
            return bool(self.runtime.matcher(structure.grammar, self.encode(text)).allowed()[self.end_id])
        except GrammarError:
            return False

    def babble(self, structure: Structure, seed: int, max_tokens: int = 400) -> list[int] | None:
        """A random walk through the masks, or None if it did not end in time."""
        draws = random.Random(seed)
        matcher = self.runtime.matcher(structure.grammar, [])
        closers = [*structure.grammar.marker_ids, self.end_id, *(self.encode(c)[0] for c in '"}],')]
        token_ids: list[int] = []
        while not matcher.is_finished:
            if len(token_ids) == max_tokens:
                return None
            mask = matcher.allowed()
            ending = [token_id for token_id in closers if mask[token_id]] if draws.random() < 0.3 else []
            token_ids.append(int(draws.choice(ending or np.flatnonzero(mask))))
            matcher.accept(token_ids[-1])
        return [token_id for token_id in token_ids if token_id != self.end_id]

    def spell(self, token_ids: list[int]) -> str:
        return b"".join(map(self.vocabulary.spell, token_ids)).decode()

    def verified(self, structure: Structure, text: str) -> Reply:
        reply = parse(structure.reply_format, list(text))
        self.guard.verify(structure.expectation, reply.content, list(reply.calls))
        return reply


@functools.cache
def rig(
    name: str = "llama",
    *,
    template: str | None = None,
    parser: str | None = None,
    reasoning_parser: str | None = None,
    special: tuple[str, ...] = (),
    spare_logits: int = 0,
) -> Rig:
    """The tokenizer of a test checkpoint, with more special tokens or another template if asked."""
    folder = checkpoint(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    num_logits = config.get("text_config", config)["vocab_size"] + spare_logits
    if special:
        tokenizer.add_special_tokens(list(special))
        num_logits = max(num_logits, tokenizer.get_vocab_size())
    end = json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
    return Rig(
        tokenizer,
        end,
        num_logits,
        _template(folder) if template is None else template,
        parser,
        reasoning_parser,
    )


def _template(folder: Path) -> str:
    if (folder / "chat_template.json").exists():
        return json.loads((folder / "chat_template.json").read_text())["chat_template"]
    return (folder / "chat_template.jinja").read_text()


@functools.cache
def smol_rig() -> Rig:
    """A real vocabulary, of 49,152 tokens."""
    path = find_config_files("HuggingFaceTB/SmolLM2-135M-Instruct", None, None) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    return Rig(tokenizer, "<|im_end|>", tokenizer.get_vocab_size(), None, None)


def schema_format(schema: Any, *, strict: bool = False) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": strict}}
