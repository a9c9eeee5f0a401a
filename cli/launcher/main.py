"""The launcher's entry point. It loads once all that engines and guard workers then inherit."""

import os
import shutil
import sys
from collections.abc import Callable

from ...contract.launching import Prepare
from ...contract.model import ModelCard
from ...supervisor.processes import forkserver

# A fork copies no threads, so none may be started here. These are read when their libraries are imported.
FORK_SAFE_ENVIRONMENT = {
    "HF_DEACTIVATE_ASYNC_LOAD": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def prepare(order: Prepare, progress: Callable[[str], None]) -> tuple[ModelCard, forkserver.Roles]:
    os.environ.update(FORK_SAFE_ENVIRONMENT)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    progress("importing torch and transformers")
    # Imported late for two reasons: the gateway imports this module and must not get torch with it, and
    # the launcher must already hold its lifeline during the seconds that this import takes.
    from .loading import load

    try:
        return load(order, progress)
    finally:
        if order.links:
            shutil.rmtree(order.links, ignore_errors=True)


if __name__ == "__main__":
    forkserver.main(prepare)
