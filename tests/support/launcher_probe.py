"""Prepares a launcher in this process, and prints what would make it unfit to fork.

It claims to be a CUDA build, so that the device is probed. The probe's own process answers with one card.
"""

import json
import os
import sys
import traceback
import types

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the launcher sets this before it imports torch; this file cannot

import psutil
import torch

from selfright.cli.launcher.main import prepare
from selfright.contract.launching import Prepare
from selfright.contract.settings import Settings

_CARD = types.SimpleNamespace(total_memory=40 * 2**30, major=9)
_ANSWERS = {"device_count": 1, "get_device_properties": _CARD}
_ENTRIES = {
    torch.cuda: ["is_available", "init", "_lazy_init", "current_device", "get_device_capability", *_ANSWERS],
    torch.accelerator: ["is_available", "device_count"],
}


def main(*orders):
    calls = []

    def watched(name):
        def call(*_, **__):
            calls.append(f"{name} from {traceback.extract_stack()[-2].filename}")
            return _ANSWERS.get(name)

        return call

    for module, names in _ENTRIES.items():
        for name in names:
            setattr(module, name, watched(name))
    torch.version.cuda = "13.0"
    ones = torch.ones
    torch.ones = lambda *sizes, device=None, **options: ones(
        *sizes, device="cpu" if device == "cuda" else device, **options
    )

    def report(**facts):
        print(json.dumps({"calls": calls, "threads": psutil.Process().num_threads(), **facts}))

    for order in map(json.loads, orders):
        card, roles = prepare(Prepare(Settings(**order["settings"]), tuple(order["roles"])), lambda _: None)
        report(device=card.limits.device, roles=sorted(roles))

    # The control: a call that transformers makes, and a thread pool, are both seen.
    sys.modules["transformers"].utils.is_torch_cuda_available()
    torch.set_num_threads(2)
    ones(2**20).sum()
    report()


if __name__ == "__main__":
    main(*sys.argv[1:])
