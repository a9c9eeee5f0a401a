"""Speculative decoding: proposes draft tokens, which the next step verifies together.

A draft is kept only if it is the token that the sampler picks anyway, so the text never depends on drafts.
"""

from array import array

from torch import Tensor

from .batch import segments_of, token_ids_of
from .device.forward_batch import ForwardBatch, Segment
from .models.model import LanguageModel
from .sampling.sampler import choose
from .scheduling.sequence import Sequence
from .scheduling.step import Step


class Proposer:
    """Proposes no drafts."""

    num_tokens = 0

    def follow(self, step: Step) -> None:
        """Called after each forward pass, so that a draft model can keep its cache in step."""

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        """Drafts for sequences that have just got a token."""
        return {}

    def _room(self, sequence: Sequence, page_size: int) -> int:
        length = min(sequence.job.max_length - 1, len(sequence.pages) * page_size)
        return max(0, min(self.num_tokens, length - len(sequence)))


class NgramProposer(Proposer):
    """Finds the sequence's last few tokens earlier in it, and proposes what followed them there."""

    def __init__(self, num_tokens: int, lengths: range, page_size: int) -> None:
        self.num_tokens = num_tokens
        self._lengths = lengths
        self._page_size = page_size

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        return {each: self.look_up(each.token_ids)[: self._room(each, self._page_size)] for each in sequences}

    def look_up(self, token_ids: list[int]) -> list[int]:
        # One character a token, so that str.rfind does the searching.
        text = array("I", token_ids).tobytes().decode("utf-32-le", "surrogatepass")
        for length in reversed(self._lengths):
            found = text.rfind(text[-length:], 0, len(text) - 1)
            if found >= 0:
                return token_ids[found + length : found + length + self.num_tokens]
        return []


class DraftProposer(Proposer):
    """Asks a smaller model, with the same noise. Its cache uses the same page numbers as the large one's."""

    def __init__(self, num_tokens: int, model: LanguageModel, num_sampleable: int) -> None:
        self.num_tokens = num_tokens
        self._model = model
        self._num_sampleable = min(num_sampleable, model.num_logits)

    def follow(self, step: Step) -> None:
        self._run(segments_of(step.chunks), token_ids_of(step.chunks), step.fresh_pages)

    def propose(self, sequences: list[Sequence]) -> dict[Sequence, list[int]]:
        page_size = self._model.page_size
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in sequences}
        for depth in range(self.num_tokens):
            sequences = [sequence for sequence in sequences if depth < self._room(sequence, page_size)]
            if not sequences:
                break
            segments = [Segment(s.pages, len(s) + depth - 1, len(s) + depth) for s in sequences]
            latest = [(drafts[sequence] or sequence.token_ids)[-1] for sequence in sequences]
            hidden = self._run(segments, latest, [])
            logits = self._model.logits(hidden)[:, : self._num_sampleable].nan_to_num().contiguous()
            guesses, _ = choose(logits, sequences, ahead=depth)
            for sequence, guess in zip(sequences, guesses.tolist(), strict=True):
                drafts[sequence].append(min(guess, self._num_sampleable - 1))
        return drafts

    def _run(self, segments: list[Segment], token_ids: list[int], fresh_pages: list[int]) -> Tensor:
        positions = [position for segment in segments for position in range(segment.start, segment.stop)]
        # The draft model reads no images, and an image placeholder's id may be beyond its vocabulary.
        token_ids = [min(token_id, self._model.num_embeddings - 1) for token_id in token_ids]
        batch = ForwardBatch(segments, [positions], fresh_pages, token_ids=token_ids)
        return self._model.run(batch, self._model.embed(token_ids), None)
