"""Rules on a whole request, applied in order before its grammar is compiled and its jobs are made.

A rule is a function that takes a `Candidate` and raises `Refusal`, with the value, the limit and the fix.
"""

from collections.abc import Callable

from . import engine, prompts, totals
from .candidate import Candidate

RULES: tuple[Callable[[Candidate], None], ...] = (
    engine.features_are_supported,
    engine.images_fit_the_encoder,
    prompts.images_fit_the_cache,
    prompts.each_fits_one_step,
    totals.prompts_are_bounded,
    totals.output_is_bounded,
)
