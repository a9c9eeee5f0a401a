"""How large a step may be. It halves when memory runs out and doubles again after a quiet spell."""

_STEPS_BEFORE_GROWTH = 64


class Budget:
    def __init__(self, max_num_tokens: int, max_num_sequences: int) -> None:
        self._full = (max_num_tokens, max_num_sequences)
        self._quiet_steps = 0
        self.restore()

    @property
    def is_shrunk(self) -> bool:
        return (self.num_tokens, self.num_sequences) != self._full

    def restore(self) -> None:
        self.num_tokens, self.num_sequences = self._full

    def shrink_below(self, num_tokens: int, num_sequences: int) -> None:
        self.num_tokens = max(1, num_tokens // 2)
        self.num_sequences = max(1, num_sequences // 2)
        self._quiet_steps = 0

    def note_success(self) -> None:
        if not self.is_shrunk:
            return
        self._quiet_steps += 1
        # The smaller the steps, the more they cost, so the sooner they grow.
        if self._quiet_steps >= min(_STEPS_BEFORE_GROWTH, 4 * self.num_tokens):
            self._quiet_steps = 0
            self.num_tokens = min(2 * self.num_tokens, self._full[0])
            self.num_sequences = min(2 * self.num_sequences, self._full[1])
