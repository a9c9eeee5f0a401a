"""The repetition, frequency and presence penalties, for a whole batch at once.

Each choice has a slot in a table on the device, which lists the distinct tokens that it has seen and how
often its reply holds each. A step uploads only the entries that changed. The table is a cache: the slot of a
choice that is new, was evicted, or has lost tokens since is filled again from its state.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .state import SamplingState
from .upload import upload

_WIDTH_STEP = 1024  # the table widens by so many columns at a time


class _Slot:
    """What the host remembers of one row of the table."""

    def __init__(self, index: int, state: SamplingState) -> None:
        self.index = index
        self.columns: dict[int, int] = {}  # by token id
        self.counts: Counter[int] = Counter()
        # Only the repetition penalty looks at the prompt.
        self.num_tokens = 0 if state.job.sampling.repetition_penalty != 1 else len(state.job.prompt_ids)

    def catch_up(self, state: SamplingState, num_logits: int, changes: list[int]) -> None:
        """Appends slot, column, token id and count to `changes`, for each entry that must be written."""
        token_ids, columns, counts = state.token_ids, self.columns, self.counts
        for token_id in token_ids[max(self.num_tokens, len(state.job.prompt_ids)) :]:
            counts[token_id] += 1
        for token_id in set(token_ids[self.num_tokens :]):
            if token_id < num_logits:  # a prompt may hold ids that have no logit
                column = columns.setdefault(token_id, len(columns))
                changes += self.index, column, token_id, counts.get(token_id, 0)
        self.num_tokens = len(token_ids)


class SeenTokens:
    """It has as many slots as the largest batch had rows, and is as wide as the most varied text was."""

    def __init__(self) -> None:
        self._slots: dict[object, _Slot] = {}  # by the state's key
        self._table = torch.empty(0, 0, 2, dtype=torch.int32)  # [slots, columns, token id and count]

    def penalise(self, logits: Tensor, states: Sequence[SamplingState]) -> None:
        """Change the logits in place."""
        penalised = {row: state for row, state in enumerate(states) if state.penalties}
        if not penalised:
            return
        slots = self._update(list(penalised.values()), logits)
        active = [
            (row, slot.index, len(slot.columns), *state.penalties)
            for (row, state), slot in zip(penalised.items(), slots, strict=True)
            if slot.columns
        ]
        if not active:
            return
        on_host = np.array(active, np.float32).T[:, :, None]  # exact for the integers, which are small
        rows, slot_indices, lengths = upload(on_host[:3].astype(np.int64), logits.device)
        repetition, frequency, presence = upload(on_host[3:].copy(), logits.device)

        # A short row repeats its first entry, so that it writes the same value again.
        columns = torch.arange(int(on_host[2].max()), device=logits.device)
        token_ids, counts = self._table[slot_indices, columns * (columns < lengths)].unbind(-1)
        values = logits[rows, token_ids]
        if (on_host[3] != 1).any():
            values = torch.where(values > 0, values / repetition, values * repetition)
        if on_host[4:].any():
            values -= (counts * frequency).add_(presence).mul_(counts.bool())
        logits.index_put_((rows, token_ids), values)

    def _update(self, states: list[SamplingState], logits: Tensor) -> list[_Slot]:
        # Until the device has the changes no slot counts, so running out of memory leaves none half written.
        known, self._slots = self._slots, {}
        if newcomers := {
            state.key: state for state in states if not _is_current(known.get(state.key), state)
        }:
            present = {state.key for state in states} - newcomers.keys()
            known = {key: slot for key, slot in known.items() if key in present}
            free = set(range(len(states))) - {slot.index for slot in known.values()}
            known |= {key: _Slot(free.pop(), state) for key, state in newcomers.items()}

        slots = [known[state.key] for state in states]
        changes: list[int] = []
        num_logits = logits.shape[1]
        for slot, state in zip(slots, states, strict=True):
            slot.catch_up(state, num_logits, changes)
        if changes:
            on_host = np.array(changes, np.int32).reshape(-1, 4)
            last_slot, last_column = on_host[:, :2].max(0).tolist()
            self._grow(last_slot + 1, last_column + 1, logits.device)
            entries = upload(on_host, logits.device)
            self._table.index_put_((entries[:, 0], entries[:, 1]), entries[:, 2:])
        self._slots = known
        return slots

    def _grow(self, num_slots: int, num_columns: int, device: torch.device) -> None:
        old = self._table
        height, width, _ = old.shape
        if num_slots > height or num_columns > width:
            shape = max(num_slots, height), max(num_columns + -num_columns % _WIDTH_STEP, width), 2
            table = torch.empty(shape, dtype=old.dtype, device=device)
            table[:height, :width] = old
            self._table = table


def _is_current(slot: _Slot | None, state: SamplingState) -> bool:
    """A slot is ahead of its state if a step verified drafts and its result was then dropped."""
    return slot is not None and slot.num_tokens <= len(state.token_ids)
