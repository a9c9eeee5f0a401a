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
from .kernels.fallback import Trials
from .models.model import LanguageModel, map_checkpoint
from .models.weights import Weights
from .planning.config import Blueprint
from .planning.sizing import MIN_PAGES, capacity_within, cpu_cache_bytes, empty_capacity
from .profiling import cuda_cache_bytes
from .sampling.grammar import GrammarRuntime


class EngineTemplate:
    def __init__(self, blueprint: Blueprint, vocabulary: Vocabulary, tokenizer: Tokenizer) -> None:
        """Do all that a fork can inherit. That excludes CUDA, so a GPU's weights stay in mapped files."""
        self._blueprint = blueprint
        self._vocabulary = vocabulary
        self._grammars = GrammarRuntime(vocabulary, tokenizer)
        self._checkpoint = map_checkpoint(blueprint.target.family, blueprint.target.folder)
        self._draft_checkpoint = blueprint.draft and map_checkpoint(
            blueprint.draft.family, blueprint.draft.folder
        )
        self._device = torch.device("cpu")
        self._placed: list[Weights] = []
        if blueprint.limits.device == "cpu":
            self._placed = [self._place(rank) for rank in range(blueprint.settings.tensor_parallel_size)]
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
        return Weights.place(self._blueprint, self._checkpoint, self._draft_checkpoint, rank, self._device)

    def _serve(self, channel: Channel, start: Start) -> None:
        blueprint, settings = self._blueprint, self._blueprint.settings
        num_ranks = settings.tensor_parallel_size
        self._device = claim(blueprint.device, start.slot, num_ranks * settings.data_parallel_size)
        weights = self._placed[start.rank] if self._placed else self._place(start.rank)
        self._placed.clear()  # the other ranks' shares are not this process's to keep

        ranks, trials = None, Trials(self._device)
        if start.rendezvous_path:
            ranks = Ranks(start.rank, num_ranks, start.rendezvous_path, self._device)
            weights.decoder.sum_ranks = ranks.sum
            trials = Trials(self._device, ranks.least)
        backend = choose_backend(blueprint, weights, trials, start.baseline)
        if start.baseline:
            capacity = start.baseline.capacity
        else:
            capacity = self._divide(trials.least(self._cache_bytes(weights, backend)))
        weights.allocate(backend, capacity)
        graphs = capture_graphs(blueprint, weights, capacity, trials, start.baseline)
        run = graphs.run if graphs else weights.decoder.run

        if weights.model is None:
            assert ranks is not None
            ranks.follow(run, blueprint.dtype)
            return
        weights.model.run = ranks.lead(run) if ranks else run
        if start.baseline is None:
            self._check_parity(weights.model)
        self._lead(channel, start, weights, capacity, backend.name, graphs is not None)

    def _cache_bytes(self, weights: Weights, backend: type[PagedCache]) -> int:
        blueprint = self._blueprint
        if blueprint.settings.kv_cache_memory_bytes:
            return blueprint.settings.kv_cache_memory_bytes
        if self._device.type == "cpu":
            return cpu_cache_bytes(blueprint, self._cpu_weight_bytes)
        weights.allocate(backend, empty_capacity(blueprint))
        return cuda_cache_bytes(blueprint, weights)

    def _divide(self, num_bytes: int) -> Capacity:
        capacity = capacity_within(self._blueprint, num_bytes)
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
        blueprint = self._blueprint
        loop, canary_logprobs = assemble(
            channel, blueprint, weights, capacity, self._vocabulary, self._grammars, start.baseline
        )
        cache_bytes = sum(decoder.cache_bytes for decoder in weights.decoders)
        dtype = str(blueprint.dtype).removeprefix("torch.")
        description = f"{self._device}, {dtype}, {backend}" + (", CUDA graphs" if has_graphs else "")
        baseline = Baseline(capacity, canary_logprobs, backend, has_graphs)
        channel.send(Ready(baseline, weights.num_bytes, cache_bytes, description))
        loop.run()
