"""Builds the parts of an engine around a loaded model, and joins them into its loop."""

from functools import partial

from ..contract.frames import Channel
from ..contract.messages import Baseline, Fired
from ..contract.model import Capacity, Vocabulary
from ..contract.settings import NGRAM
from .checks.canary import Canary
from .checks.injection import Injector
from .device.cores import Threads
from .embedding.assembly import assemble_embedding
from .embedding.pooler import EmbeddingHead
from .embedding.runner import Decoder
from .kept.keeper import Keeper
from .kernels.kv_pool import FIRST_JOB_PAGE, canary_pages
from .loop import EngineLoop
from .models.model import LanguageModel, Models
from .models.vision import VisionTower
from .planning.config import EngineConfig
from .runner import Runner
from .sampling.grammar import GrammarRuntime
from .scheduling.base import Budget
from .scheduling.intake import JobIntake
from .scheduling.scheduler import Scheduler, SchedulerConfig
from .speculation import DraftProposer, NgramProposer, Proposer


def assemble(
    channel: Channel,
    config: EngineConfig,
    models: Models,
    tower: VisionTower | None,
    capacity: Capacity,
    keepers: list[Keeper],
    vocabulary: Vocabulary,
    grammars: GrammarRuntime | None,
    baseline: Baseline | None,
    *,
    is_exact: bool,
) -> tuple[EngineLoop, list[float]]:
    """The loop, ready to run, and the canary's known answer. Raises CanaryError if the canary fails."""
    settings = config.settings
    proposer = _proposer(config, models.draft, vocabulary)
    injector = (
        Injector(lambda injection: channel.send(Fired(injection)), keepers[0].scribble if keepers else None)
        if settings.enable_fault_injection
        else None
    )
    runner = Runner(
        models.target,
        vocabulary.num_sampleable,
        tower,
        config.cross_slots_per_image,
        proposer,
        injector,
    )
    canary = Canary(
        runner,
        partial(canary_scheduler, capacity),
        baseline.canary_logprobs if baseline else None,
        is_exact=is_exact,
    )
    canary.check()
    assert canary.expected is not None

    scheduler = _job_scheduler(config, capacity, keepers, proposer.num_tokens)
    intake = JobIntake(config.target.family.positions, grammars, config.cross_slots_per_image > 0)
    return EngineLoop(channel, intake, scheduler, runner, canary, injector, Threads()), canary.expected


def assemble_decoder_embedding(
    channel: Channel,
    config: EngineConfig,
    model: LanguageModel,
    head: EmbeddingHead,
    capacity: Capacity,
    keepers: list[Keeper],
    baseline: Baseline | None,
) -> tuple[EngineLoop, list[float]]:
    """The same schedulers and cache, with pooling in place of sampling."""
    if head.config.needs_every_token:
        config, keepers = config.changed(enable_prefix_caching=False), []
    scheduler, for_canary = _job_scheduler(config, capacity, keepers, 0), partial(canary_scheduler, capacity)
    return assemble_embedding(channel, config, Decoder(model), head, scheduler, for_canary, baseline)


def _job_scheduler(
    config: EngineConfig, capacity: Capacity, keepers: list[Keeper], num_draft_tokens: int
) -> Scheduler:
    settings, limits = config.settings, config.limits
    scheduler_config = SchedulerConfig(
        max_num_seqs=limits.max_num_seqs,
        images_per_step=config.images_per_step,
        splits_prompts=settings.enable_chunked_prefill,
        caches_prefixes=settings.enable_prefix_caching,
        num_draft_tokens=num_draft_tokens,
    )
    budget = Budget(limits.max_num_batched_tokens, limits.max_num_seqs)
    return Scheduler(capacity, FIRST_JOB_PAGE, budget, scheduler_config, *keepers)


def canary_scheduler(capacity: Capacity) -> Scheduler:
    """It has pages of its own, so the canary can run whatever the jobs hold."""
    pages = canary_pages(capacity)
    own = Capacity(capacity.page_size, len(pages), layout=capacity.layout)
    return Scheduler(own, pages.start, Budget(capacity.page_size, 1), SchedulerConfig(1))


def _proposer(config: EngineConfig, draft: LanguageModel | None, vocabulary: Vocabulary) -> Proposer:
    settings = config.settings
    if draft:
        return DraftProposer(settings.num_speculative_tokens, draft, vocabulary.num_sampleable)
    if settings.speculative_model == NGRAM:
        longest = settings.ngram_prompt_lookup_max
        lengths = range(min(settings.ngram_prompt_lookup_min, longest), longest + 1)
        return NgramProposer(settings.num_speculative_tokens, lengths, config.page_size)
    return Proposer()
