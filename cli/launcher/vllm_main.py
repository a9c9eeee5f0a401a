"""The entry point of the launcher in vLLM's environment. It forks only engines."""

import os
import signal
import sys
from collections.abc import Callable

from ...contract.errors import StartupError
from ...contract.launching import Prepare
from ...contract.model import ModelCard
from ...supervisor.processes import forkserver
from .main import FORK_SAFE_ENVIRONMENT

# The operator's own values for these win.
_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "TRANSFORMERS_VERBOSITY": "error",
    # As vLLM sets them for its CPU workers: Intel's OpenMP would otherwise spin for long after each step.
    "KMP_BLOCKTIME": "5",
    "KMP_TPAUSE": "0",
    # An engine's ranks are on one machine, so nothing of theirs need listen beyond it.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # it would poll the ranks' rendezvous file after that is removed
}


def prepare(order: Prepare, progress: Callable[[str], None]) -> tuple[ModelCard, forkserver.Roles]:
    assert order.card is not None
    assert order.card.delegate is not None
    _set_environment(order)
    progress("importing vLLM")
    # Imported late: the launcher must hold its lifeline, and have that environment, by now.
    import torch
    from tokenizers import Tokenizer

    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork
    from ...engine.vllm.config import in_its_own_words
    from ...engine.vllm.fork_safety import has_started_cuda
    from ...engine.vllm.main import VllmTemplate

    progress("configuring vLLM")
    tokenizer = Tokenizer.from_str(order.card.delegate.tokenizer_json)
    try:
        template = VllmTemplate(order.settings, order.card, tokenizer)
    except StartupError:
        raise
    except Exception as error:  # vLLM raises many types
        raise StartupError(in_its_own_words(error)) from error
    if forkserver.forks(order.settings) and has_started_cuda():
        raise StartupError(
            "vLLM started CUDA while it was configured, so it cannot be forked; pass --start-method spawn."
        )
    # One of vLLM's libraries spends seconds describing a crash, which would be taken for a hang.
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    return order.card, {"engine": template.run}


def _set_environment(order: Prepare) -> None:
    if os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0") != "0":
        raise StartupError("Selfright drives vLLM's V1 model runner; unset VLLM_USE_V2_MODEL_RUNNER.")
    os.environ.update(_DEFAULT_ENVIRONMENT | os.environ | FORK_SAFE_ENVIRONMENT)
    if order.settings.batch_invariant:
        os.environ["VLLM_BATCH_INVARIANT"] = "1"
    # As if the environment were activated: vLLM's compilers look for ninja there.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])


if __name__ == "__main__":
    forkserver.main(prepare)
