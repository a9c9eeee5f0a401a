"""What a rule may look at."""

from dataclasses import dataclass

from ...contract.model import Capacity, Limits
from ...contract.settings import Settings
from ..apis.openai import GenerationRequest
from ..text.prompts import Prompt


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A request whose prompts are tokenized and fit the context, with the server that would run it."""

    request: GenerationRequest
    prompts: list[Prompt]
    reply_lengths: list[int]  # the most tokens that a reply to each prompt may have
    num_top_logprobs: int | None
    settings: Settings
    limits: Limits
    capacity: Capacity
