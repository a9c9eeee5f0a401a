"""Reads a tokenizer into a table of bytes, with which the gateway detokenises and grammars are matched."""

import json
import re
from collections.abc import Callable, Iterable

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ...contract.errors import StartupError
from ...contract.model import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def read_vocabulary(
    tokenizer: Tokenizer,
    *,
    end_ids: Iterable[int],
    marker_ids: Iterable[int],
    num_embeddings: int,
    num_logits: int,
) -> Vocabulary:
    """`marker_ids` are special to the model even if the tokenizer does not flag them."""
    spell = _speller(tokenizer)
    added = tokenizer.get_added_tokens_decoder()
    entries = tokenizer.get_vocab(with_added_tokens=True)
    token_bytes = [b""] * (max(entries.values()) + 1)
    for text, token_id in entries.items():
        token_bytes[token_id] = text.encode() if token_id in added else spell(text)
    flagged = {token_id for token_id, token in added.items() if token.special}
    return Vocabulary(
        token_bytes=token_bytes,
        special_ids=frozenset(flagged.union(marker_ids)),
        end_ids=tuple(sorted({token_id for token_id in end_ids if 0 <= token_id < num_logits})),
        num_embeddings=num_embeddings,
        num_logits=num_logits,
    )


def _speller(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    decoder = json.loads(tokenizer.to_str())["decoder"] or {"type": "none"}
    kinds = {step["type"] for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in kinds:
        byte_of = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
        return lambda text: b"".join(byte_of.get(character) or character.encode() for character in text)
    if kinds & {"ByteFallback", "Metaspace"}:
        return _spell_sentencepiece
    if "WordPiece" in kinds:
        return lambda text: (text[2:] if text.startswith("##") else f" {text}").encode()
    raise StartupError(
        f"This model's tokenizer decodes with {', '.join(sorted(kinds))}; "
        "choose a model with a byte-level, SentencePiece or WordPiece tokenizer."
    )


def _spell_sentencepiece(text: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(match[1])
    return text.replace("\u2581", " ").encode()
