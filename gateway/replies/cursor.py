"""One reader's position in a reply, with the text that it has read so far."""

from collections.abc import Iterator

from ...contract.checks import ReplyOptions
from ...contract.model import Vocabulary
from ...supervisor.journal import JobState
from .choice import Choice, ChoiceReader, Delta

# Work on the event loop is counted in units of about the time that one logprob takes to encode.
_WORK_PER_DELTA = 4
_WORK_PER_BATCH = 512


class Cursor:
    """Starts at the beginning. The journal keeps every token, so every cursor reads the same text."""

    def __init__(self, jobs: list[JobState], options: ReplyOptions, vocabulary: Vocabulary) -> None:
        self.options = options
        self.vocabulary = vocabulary
        self._prompts = one_for_each_prompt(jobs)
        self.num_prompt_tokens = sum(len(state.job.prompt_ids) for state in self._prompts)
        self.num_cached_tokens = 0
        self.num_completion_tokens = 0
        self.num_characters = 0

        special_ids = vocabulary.special_ids if options.skip_special_tokens else frozenset()
        hidden_ids = special_ids - options.reply_format.visible_token_ids
        echoes, n = options.echoes or (None,) * len(self._prompts), len(jobs) // len(self._prompts)
        self.readers = [
            ChoiceReader(Choice(index), state, options, vocabulary, hidden_ids, echoes[index // n])
            for index, state in enumerate(jobs)
        ]
        self.unfinished = dict(enumerate(self.readers))
        self._work_per_token = 1 + (jobs[0].job.num_top_logprobs or 0) + len(options.stop)

    def advance(self) -> Iterator[tuple[list[Delta], int]]:
        """The next delta of each choice that has one, in batches of a millisecond or two, with their work."""
        deltas: list[Delta] = []
        work = 0
        for delta in filter(None, map(ChoiceReader.read, tuple(self.unfinished.values()))):
            if not deltas:
                self.num_cached_tokens = count_cached_tokens(self._prompts)
            deltas.append(delta)
            if not delta.is_echo:
                self.num_completion_tokens += len(delta.tokens)
            if delta.finish_reason:
                del self.unfinished[delta.index]
            work += _WORK_PER_DELTA + self._work_per_token * len(delta.tokens) + delta.num_characters // 256
            if work >= _WORK_PER_BATCH:
                yield deltas, work
                deltas, work = [], 0
        if deltas:
            yield deltas, work

    def close(self) -> None:
        """Frees the text now, even if a traceback still refers to the cursor."""
        self.readers, self.unfinished, self._prompts = [], {}, []


def one_for_each_prompt(jobs: list[JobState]) -> list[JobState]:
    return [state for state in jobs if state.job.choice_index == 0]


def count_cached_tokens(prompts: list[JobState]) -> int:
    return sum(state.num_cached_tokens or 0 for state in prompts)
