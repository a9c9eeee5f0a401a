"""An engine's start. The launcher makes one `EngineTemplate`, and every engine is a fork that runs it."""

import socket
import traceback

import torch
from tokenizers import Tokenizer

from ..contract.errors import StartupError
from ..contract.faults import Fault, FaultKind
from ..contract.frames import Channel
from ..contract.messages import Baseline, CannotStart, Ready, Start, ToEngine
from ..contract.model import Capacity, Vocabulary
from .assembly import assemble
from .checks.canary import CanaryError
from .checks.parity import ParityError, check_parity
from .device.diagnosis import diagnose
from .device.probe import claim
from .device.ranks import RankError, Ranks
from .kernels.attention import PagedCache
from .kernels.choice import capture_graphs, choose_backend
from .kernels.fallback import KernelChecks
from .models.model import LanguageModel, map_checkpoint
from .models.weights import Weights
from .planning.config import EngineConfig
from .planning.sizing import MIN_PAGES, capacity_within, cpu_cache_bytes, empty_capacity
from .profiling import cuda_cache_bytes
from .sampling.grammar import GrammarRuntime


class EngineTemplate:
    def __init__(self, config: EngineConfig, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        """Do all that a fork can inherit. That excludes CUDA, so a GPU's weights stay in mapped files."""
        self._config = config
        self._vocabulary = vocabulary
        self._grammars = GrammarRuntime(vocabulary, tokenizer)
        self._checkpoint = map_checkpoint(config.target.family, config.target.folder)
        self._draft_checkpoint = config.draft and map_checkpoint(config.draft.family, config.draft.folder)
        self._device = torch.device("cpu")
        self._placed: list[Weights] = []
        if config.limits.device == "cpu":
            self._placed = [self._place(rank) for rank in range(config.settings.tensor_parallel_size)]
        self._cpu_weight_bytes = sum(weights.num_bytes for weights in self._placed)

    def run(self, sock: socket.socket) -> None:
        channel = Channel(sock, ToEngine)
        try:
            with torch.inference_mode():
                self._serve(channel, channel.receive())
        except (EOFError, ConnectionError):
            pass  # the supervisor has let this engine go
        except StartupError as error:
            channel.send(CannotStart(str(error)))
        except CanaryError as error:
            channel.send(Fault(FaultKind.CANARY, str(error)))
        except Exception as error:
            traceback.print_exc()
            cause = error.__cause__ if isinstance(error, RankError) else error
            assert isinstance(cause, Exception)
            channel.send(diagnose(cause, self._device))

    def _place(self, rank: int) -> Weights:
        return Weights.place(self._config, self._checkpoint, self._draft_checkpoint, rank, self._device)

    def _serve(self, channel: Channel, start: Start) -> None:
        config, settings = self._config, self._config.settings
        num_ranks = settings.tensor_parallel_size
        self._device = claim(config.device, start.slot, num_ranks * settings.data_parallel_size)
        weights = self._placed[start.rank] if self._placed else self._place(start.rank)
        self._placed.clear()  # the other ranks' shares are not this process's to keep

        ranks, checks = None, KernelChecks(self._device)
        if start.rendezvous_path:
            ranks = Ranks(start.rank, num_ranks, start.rendezvous_path, self._device)
            weights.decoder.all_reduce = ranks.sum
            checks = KernelChecks(self._device, ranks.least)
        backend = choose_backend(config, weights, checks, start.baseline)
        if start.baseline:
            capacity = start.baseline.capacity
        else:
            capacity = self._divide(checks.least(self._cache_bytes(weights, backend)))
        weights.allocate(backend, capacity)
        graphs = capture_graphs(config, weights, capacity, checks, start.baseline)
        run = graphs.run if graphs else weights.decoder.run

        if weights.model is None:
            assert ranks is not None
            ranks.follow(run, config.dtype)
            return
        weights.model.run = ranks.lead(run) if ranks else run
        if start.baseline is None:
            self._check_parity(weights.model)
        self._lead(channel, start, weights, capacity, backend.name, graphs is not None)

    def _cache_bytes(self, weights: Weights, backend: type[PagedCache]) -> int:
        config = self._config
        if config.settings.kv_cache_memory_bytes:
            return config.settings.kv_cache_memory_bytes
        if self._device.type == "cpu":
            return cpu_cache_bytes(config, self._cpu_weight_bytes)
        weights.allocate(backend, empty_capacity(config))
        return cuda_cache_bytes(config, weights)

    def _divide(self, num_bytes: int) -> Capacity:
        capacity = capacity_within(self._config, num_bytes)
        if capacity.num_pages < MIN_PAGES:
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
                "Try --dtype float32, or choose a model from docs/models.md."
            ) from error

    def _lead(
        self,
        channel: Channel,
        start: Start,
        weights: Weights,
        capacity: Capacity,
        backend: str,
        has_graphs: bool,
    ) -> None:
        config = self._config
        loop, canary_logprobs = assemble(
            channel, config, weights, capacity, self._vocabulary, self._grammars, start.baseline
        )
        cache_bytes = sum(decoder.cache_bytes for decoder in weights.decoders)
        dtype = str(config.dtype).removeprefix("torch.")
        description = f"{self._device}, {dtype}, {backend}" + (", CUDA graphs" if has_graphs else "")
        baseline = Baseline(capacity, canary_logprobs, backend, has_graphs)
        channel.send(Ready(baseline, weights.num_bytes, cache_bytes, description))
        loop.run()
