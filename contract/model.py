"""Facts about the served model that hold for the server's life."""

from bisect import bisect_right
from typing import Any, Literal

import msgspec

from .files import ServedFile

# Model types whose first token has position 2, because the padding token has position 1.
_POSITIONS_AFTER_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")


class Vocabulary(msgspec.Struct, frozen=True):
    """Three sizes stay distinct. Llama 3.2 Vision has 128,257 tokens, 128,264 embeddings and 128,256 logits.

    A prompt may hold any id below `num_embeddings`. A mask, bias or penalty is `num_logits` wide.
    Only ids below `num_sampleable` are ever sampled.
    """

    token_bytes: list[bytes]  # the bytes of each token in the tokenizer
    special_ids: frozenset[int]  # special tokens, the image token included; user text never yields them
    end_ids: tuple[int, ...]  # the tokens with which the model ends a reply
    num_embeddings: int
    num_logits: int

    @property
    def num_sampleable(self) -> int:
        return min(len(self.token_bytes), self.num_logits)

    def spell(self, token_id: int) -> bytes:
        return self.token_bytes[token_id] if token_id < len(self.token_bytes) else b""


class Limits(msgspec.Struct, frozen=True):
    """The settings whose defaults depend on the model and the device, resolved."""

    device: Literal["cpu", "cuda"]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int


Feature = Literal["generation", "embeddings", "images", "image_embeds", "prompt_logprobs"]


class PageLayout(msgspec.Struct, frozen=True):
    """How a model's layers use pages. By default a page holds some tokens' keys and values for them all."""

    windows: tuple[int | None, ...] = (None,)  # of each group of layers. A group has pages of its own
    layer_groups: tuple[int, ...] = ()  # each attention layer's group. If empty, all are in the first
    lookahead: int = 0  # the most tokens that a step computes
    max_length: int = 0  # the model's, which is the only limit where every layer has a window
    state_pages: int = 0  # so many hold one copy of a sequence's recurrent state

    @property
    def has_one_table(self) -> bool:
        """Whether one page holds all that the model keeps of its tokens."""
        return len(self.windows) == 1 and not self.state_pages


class Capacity(msgspec.Struct, frozen=True):
    """What an engine can take. The first one measures it and all later ones keep it, so admitted jobs fit."""

    page_size: int
    num_pages: int
    num_cross_pages: int = 0  # the pool for cross-attention keys and values
    cross_slots_per_image: int = 0
    limits: Limits | None = None  # from an engine that resolves its own; they replace the launcher's
    max_image_tokens: int | None = None  # the most placeholders that one image may have
    unsupported: tuple[tuple[Feature, str], ...] = ()  # what it cannot do, and why; the guards refuse these
    layout: PageLayout = PageLayout()

    @property
    def num_tokens(self) -> int:
        """The longest sequence that the cache holds."""
        most = max(self.num_pages, self.pages_for(self.layout.max_length))
        lengths = range(self.page_size, (most + 1) * self.page_size, self.page_size)
        return bisect_right(lengths, self.num_pages, key=self.pages_held) * self.page_size

    def pages_held(self, length: int) -> int:
        """The most pages that a sequence of this length holds at once."""
        count = self.pages_for(length)
        tables = (
            min(count, self.window_pages(window)) if window else count for window in self.layout.windows
        )
        return sum(tables) + 2 * self.layout.state_pages  # a step reads one state and writes the next

    def window_pages(self, window: int) -> int:
        """The most that a group holds for a sequence: its window, an unfinished page and a step's tokens."""
        return self.pages_for(window - 1) + 1 + self.pages_for(self.layout.lookahead)

    def pages_for(self, num_slots: int) -> int:
        return -(-num_slots // self.page_size)

    def cross_pages_for(self, num_images: int) -> int:
        return self.pages_for(num_images * self.cross_slots_per_image)


class Delegate(msgspec.Struct, frozen=True):
    """A second launcher, in an engine's own Python environment, and what it cannot find out for itself."""

    python: str
    module: str
    local_paths: dict[str, Any]  # the settings that name files, as they are once those are downloaded
    tokenizer_json: str  # as the guards have it, so that both compile a grammar alike


class ModelCard(msgspec.Struct, frozen=True):
    """What the launcher tells the gateway, which cannot read the model's files without importing torch."""

    vocabulary: Vocabulary
    limits: Limits
    accepts_images: bool
    start_allowance_s: float  # how long an engine may take to start, beyond the hang timeout
    commit: str | None  # pins a hub model, so that every Ray node downloads the same one
    warnings: tuple[str, ...]
    draft_commit: str | None = None
    files: tuple[ServedFile, ...] = ()  # all that the first launcher read
    delegate: Delegate | None = None  # if another launcher forks the engines
    embedding_size: int | None = None  # if it is an embedding model


def context_length_of(text_config: Any) -> int | None:
    """The positions that a transformers configuration allows. None if it states no limit, as for Mamba."""
    length: int | None = getattr(text_config, "max_position_embeddings", None)
    if length and text_config.model_type in _POSITIONS_AFTER_PADDING:
        return length - 2
    rope = getattr(text_config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") == "yarn":
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length
