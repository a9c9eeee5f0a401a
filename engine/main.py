"""Starts an engine: load the weights, choose kernels, allocate the cache, run the checks, enter the loop.

The launcher makes one `EngineTemplate`, and every engine is a fork that runs it.
"""

from collections.abc import Callable
from functools import partial

from tokenizers import Tokenizer

from ..contract.errors import StartupError
from ..contract.frames import Channel
from ..contract.messages import Baseline, Ready, Start
from ..contract.model import Capacity, Vocabulary
from .assembly import assemble, assemble_decoder_embedding
from .checks.parity import ParityError, check_parity, release_unchecked_experts
from .device.cores import return_freed_memory
from .device.file_pages import release_file_pages
from .device.probe import claim
from .device.ranks import Ranks
from .embedding.pooler import EmbeddingHead
from .kept.keeper import Keeper
from .kept.memory import KeptMemory
from .kernels.checks import KernelChecks
from .kernels.choice import choose_backend, fast_backends, name_processor
from .kernels.torch_check import is_torch_invariant
from .models.graphs import capture_graphs
from .models.model import LanguageModel, Models
from .models.weights import Weights, map_checkpoint
from .planning.config import EngineConfig
from .planning.sizing import capacity_within, cpu_cache_bytes, empty_capacity, kept_copy_bytes, min_pages
from .profiling import cuda_cache_bytes
from .sampling.grammar import GrammarRuntime
from .takeover import Takeover
from .template import Template


class EngineTemplate(Template):
    def __init__(self, config: EngineConfig, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        """Do all that a fork can inherit. That excludes CUDA, so a GPU's weights stay in mapped files."""
        self._config = config
        self._vocabulary = vocabulary
        embedding = config.target.embedding
        self._head = embedding and EmbeddingHead.read(config.target.folder, embedding)
        self._grammars = None if embedding else GrammarRuntime(vocabulary, tokenizer)
        draft = config.draft
        self._checkpoint = map_checkpoint(config.target.family, config.target.folder)
        self._draft_checkpoint = map_checkpoint(draft.family, draft.folder) if draft else None
        fast_backends(config.limits.device, config.dtype)  # imports their kernels
        self._preloaded: list[Weights] = []
        if config.limits.device == "cpu":
            self._preloaded = [self._load(rank) for rank in range(config.settings.tensor_parallel_size)]
            self._release_checkpoints()
            release_unchecked_experts(self._preloaded[0].target, self._checkpoint)
        self._cpu_weight_bytes = sum(weights.num_bytes for weights in self._preloaded)

    def _release_checkpoints(self) -> None:
        """Reading them has brought a second copy of the weights into memory."""
        for checkpoint in filter(None, (self._checkpoint, self._draft_checkpoint)):
            release_file_pages(checkpoint.parameters())
        return_freed_memory()

    def _load(self, rank: int) -> Weights:
        return Weights.load(self._config, self._checkpoint, self._draft_checkpoint, rank, self._device)

    def _serve(self, channel: Channel, start: Start, takeover: Takeover) -> None:
        config, baseline = self._config, start.baseline
        num_ranks = config.settings.tensor_parallel_size
        if config.device == "cuda":
            takeover.wait_before_using_gpu()
        self._device = claim(config.device, start.slot, num_ranks * config.settings.data_parallel_size)
        takeover.spare_cores()
        weights = self._preloaded[start.rank] if self._preloaded else self._load(start.rank)
        self._preloaded.clear()  # frees this process's references to the other ranks' shards

        ranks, all_reduce, checks = None, None, KernelChecks(self._device)
        if start.rendezvous_path:
            ranks = Ranks(start.rank, num_ranks, start.rendezvous_path, self._device)
            all_reduce, checks = ranks.all_reduce, KernelChecks(self._device, ranks.minimum)
        backend = choose_backend(
            weights.cache_specs,
            config.page_size,
            config.dtype,
            checks,
            baseline,
            linear=weights.linear,
            is_batch_invariant=config.settings.batch_invariant,
        )
        allocate = partial(Models.allocate, weights, backend, all_reduce=all_reduce)
        if baseline:
            capacity = baseline.capacity
        else:
            capacity = self._divide(checks.min_over_ranks(self._cache_bytes(allocate, weights, start.rank)))
        eager = allocate(capacity)
        # Graphs are for decode steps, which an embedding model does not have.
        graphed = None if self._head else capture_graphs(config, eager, capacity, checks, baseline)
        models = graphed or eager
        path = start.kept_path
        kept = KeptMemory(path, models.pool_groups, kept_copy_bytes(config), ranks) if path else None

        if ranks and start.rank > 0:
            ranks.follow(models.target.run, config.dtype, kept.follow if kept else None)
            return
        if ranks:
            models = Models(models.target.with_run(ranks.lead(models.target.run)), models.draft)
        if baseline is None:
            self._check_parity(models.target)
            self._release_checkpoints()
        keepers = [Keeper(kept, store) for store in range(len(kept.stores))] if kept else []
        self._lead(channel, start, takeover, weights, models, capacity, keepers, graphed is not None)

    def _cache_bytes(self, allocate: Callable[[Capacity], Models], weights: Weights, rank: int) -> int:
        config = self._config
        if config.settings.kv_cache_memory_bytes:
            return config.settings.kv_cache_memory_bytes
        if self._device.type == "cpu":
            return cpu_cache_bytes(config, self._cpu_weight_bytes)
        return cuda_cache_bytes(config, allocate(empty_capacity(config)), weights.tower, is_leader=rank == 0)

    def _divide(self, num_bytes: int) -> Capacity:
        capacity = capacity_within(self._config, num_bytes)
        if capacity.num_pages < min_pages(capacity):
            raise StartupError(
                "No memory is left for the cache. Stop other programs that use the device, "
                "or see what `selfright check` suggests."
            )
        return capacity

    def _check_parity(self, model: LanguageModel) -> None:
        try:
            check_parity(model, self._checkpoint)
        except ParityError as error:
            raise StartupError(
                f"Selfright cannot run this {type(self._checkpoint).__name__} correctly: {error}. "
                f"{'Use' if model.dtype.itemsize == 4 else 'Try --dtype float32, or use'} --engine vllm."
            ) from error

    def _exact_on(self, weights: Weights, models: Models, baseline: Baseline | None) -> str:
        """The processor's name if this engine is exact, and otherwise nothing."""
        processor = name_processor(self._device)
        is_invariant = weights.is_batch_invariant and models.target.cache.attention.is_batch_invariant
        if is_invariant and baseline is None and self._device.type == "cpu":
            is_invariant = is_torch_invariant()
        # An embedding's pooling adds up its tokens chunk by chunk.
        if is_invariant and not self._head and (baseline is None or baseline.exact_on == processor):
            return processor
        if self._config.settings.batch_invariant and not self._head:
            cause = f"{processor} is not the first engine's processor" if is_invariant else "its kernels vary"
            raise StartupError(f"--batch-invariant cannot hold for this engine: {cause}. Leave the flag out.")
        return ""

    def _lead(
        self,
        channel: Channel,
        start: Start,
        takeover: Takeover,
        weights: Weights,
        models: Models,
        capacity: Capacity,
        keepers: list[Keeper],
        has_graphs: bool,
    ) -> None:
        config, exact_on = self._config, self._exact_on(weights, models, start.baseline)
        if self._head:
            loop, canary_logprobs = assemble_decoder_embedding(
                channel, config, models.target, self._head, capacity, keepers, start.baseline
            )
        else:
            loop, canary_logprobs = assemble(
                channel,
                config,
                models,
                weights.tower,
                capacity,
                keepers,
                self._vocabulary,
                self._grammars,
                start.baseline,
                is_exact=bool(exact_on),
            )
        backend = models.target.cache.attention.name
        dtype = str(config.dtype).removeprefix("torch.")
        description = f"{self._device}, {dtype}, {backend}" + (", CUDA graphs" if has_graphs else "")
        baseline = Baseline(capacity, canary_logprobs, backend, has_graphs, exact_on=exact_on)
        takeover.wait()
        loop.inherit_pages()
        channel.send(
            Ready(
                baseline,
                weights.num_bytes,
                models.cache_bytes,
                description,
                weights.matrix_kernel,
                is_cache_shared=bool(keepers) and kept_copy_bytes(config) is None,
                is_exact=bool(exact_on),
            )
        )
        loop.run()
