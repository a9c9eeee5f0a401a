"""Guesses at the next tokens, which one step then verifies together.

A guess is kept only if it is the token that the sampler picks anyway, so the text never depends on guesses.
"""

from array import array

from torch import Tensor

from .batch import reads_of, token_ids_of
from .device.forward_batch import ForwardBatch, Segment
from .models.model import LanguageModel
from .sampling.sampler import choose
from .scheduling.scheduler import Chunk
from .scheduling.sequence import Sequence


class Proposer:
    """Guesses nothing."""

    num_tokens = 0

    def follow(self, chunks: list[Chunk], fresh_pages: list[int]) -> None:
        """See what the model has just computed."""

    def propose(self, sequences: list[Sequence]) -> None:
        """Set `draft_ids` of sequences that have just got a token."""

    def _room(self, sequence: Sequence, page_size: int) -> int:
        length = min(sequence.job.max_length - 1, len(sequence.pages) * page_size)
        return max(0, min(self.num_tokens, length - len(sequence)))


class NgramProposer(Proposer):
    """Guesses that the text goes on as it did the last time that it ended this way."""

    def __init__(self, num_tokens: int, lengths: range, page_size: int) -> None:
        self.num_tokens = num_tokens
        self._lengths = lengths
        self._page_size = page_size

    def propose(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.draft_ids = self.look_up(sequence.token_ids)[: self._room(sequence, self._page_size)]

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

    def follow(self, chunks: list[Chunk], fresh_pages: list[int]) -> None:
        self._run(reads_of(chunks), token_ids_of(chunks), fresh_pages)

    def propose(self, sequences: list[Sequence]) -> None:
        page_size = self._model.page_size
        for depth in range(self.num_tokens):
            sequences = [sequence for sequence in sequences if depth < self._room(sequence, page_size)]
            if not sequences:
                return
            reads = [Segment(s.pages, len(s) + depth - 1, len(s) + depth) for s in sequences]
            latest = [(sequence.draft_ids or sequence.token_ids)[-1] for sequence in sequences]
            hidden = self._run(reads, latest, [])
            logits = self._model.logits(hidden)[:, : self._num_sampleable].nan_to_num().contiguous()
            guesses, _ = choose(logits, sequences, ahead=depth)
            for sequence, guess in zip(sequences, guesses.tolist(), strict=True):
                sequence.draft_ids.append(min(guess, self._num_sampleable - 1))

    def _run(self, reads: list[Segment], token_ids: list[int], fresh_pages: list[int]) -> Tensor:
        positions = [position for read in reads for position in range(read.start, read.stop)]
        # It reads no images: to it a placeholder is just a token, and perhaps not one that it has.
        inputs = self._model.embed([min(token_id, self._model.num_embeddings - 1) for token_id in token_ids])
        return self._model.run(ForwardBatch(reads, [positions], fresh_pages), inputs, None)
