"""Finding the device without touching it, and naming its faults."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from selfright.contract.errors import StartupError
from selfright.contract.faults import FaultKind
from selfright.contract.settings import Settings
from selfright.engine.device import probe as device
from selfright.engine.device.diagnosis import diagnose
from selfright.engine.device.probe import Gpus, choose_device, find_gpus
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.planning import config
from support.checkpoints import checkpoint
from support.decoders import config_of
from support.server import PATIENCE_S, SMOL_VLM

CPU = torch.device("cpu")
OLD_DRIVER = Gpus([], problem="The NVIDIA driver on your system is too old")


@pytest.fixture
def dev_with_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "nvidia0").touch()
    return tmp_path


def cuda_error(code):
    error = torch.AcceleratorError("CUDA error: something\nand advice")
    error.error_code = code
    return error


def test_a_gpu_that_torch_cannot_use_stops_the_start(dev_with_gpu):
    with pytest.raises(StartupError, match=r"too old.*update the driver, or pass --device cpu"):
        choose_device("auto", OLD_DRIVER, dev_with_gpu)


def test_a_gpu_that_was_hidden_on_purpose_does_not(dev_with_gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto", OLD_DRIVER, dev_with_gpu) == "cpu"


def test_without_a_gpu_only_auto_means_cpu(tmp_path):
    (tmp_path / "nvidiactl").touch()
    assert choose_device("auto", OLD_DRIVER, tmp_path) == "cpu"
    assert choose_device("auto", Gpus([2**30]), tmp_path) == "cuda"
    with pytest.raises(StartupError, match="cannot use a GPU"):
        choose_device("cuda", OLD_DRIVER, tmp_path)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_driver_that_crashes_takes_only_the_probe_with_it(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(device, "_ask_cuda", lambda: os._exit(1))
    assert find_gpus() == Gpus([], problem="asking the driver crashed the process")


def test_an_engine_on_cuda_keeps_sdpa_away_from_cudnn(monkeypatch):
    monkeypatch.setattr(device, "take_cores", lambda *_, **__: 1)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]):  # restores them afterwards
        assert device.claim("cuda", 1, 2) == torch.device("cuda", 1)
        assert torch.backends.cuda.flash_sdp_enabled()
        assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_engines_that_run_elsewhere_are_taken_at_their_word(monkeypatch):
    monkeypatch.setattr(config, "find_gpus", lambda: pytest.fail("this machine's GPUs were probed"))
    segment = config.EngineConfig.read(
        Settings(model=str(checkpoint("llama")), device="cuda"), is_local=False
    )
    assert (segment.limits.device, segment.limits.max_num_batched_tokens) == ("cuda", 8192)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (cuda_error(700), FaultKind.ILLEGAL_ADDRESS),
        (cuda_error(710), FaultKind.DEVICE_ASSERT),
        (cuda_error(719), FaultKind.DEVICE_ERROR),
        (cuda_error(2), FaultKind.OOM),
        (torch.OutOfMemoryError("tried to allocate"), FaultKind.OOM),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), FaultKind.OOM),
        (RuntimeError("an illegal memory access, says only the text"), FaultKind.EXCEPTION),
    ],
)
def test_faults_on_a_device_that_still_works(error, kind):
    fault = diagnose(error, CPU)
    assert fault.kind == kind
    assert "\n" not in fault.cause


@pytest.mark.parametrize("error", [RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED"), torch.OutOfMemoryError()])
def test_a_sticky_fault_is_found_behind_any_message(error, monkeypatch):
    def broken(*_, **__):
        raise cuda_error(700)

    monkeypatch.setattr(torch, "ones", broken)
    assert diagnose(error, CPU).kind == FaultKind.ILLEGAL_ADDRESS


def test_the_launcher_stays_fit_to_fork():
    both = ["guard", "engine"]
    mllama, draft = str(checkpoint("mllama")), str(checkpoint("mllama-draft"))
    orders = [
        {"settings": {"model": mllama, "speculative_model": draft}, "roles": both},
        {"settings": {"model": str(checkpoint("qwen3_vl"))}, "roles": ["engine"]},
        {"settings": {"model": SMOL_VLM, "device": "cpu"}, "roles": both},
        # Far more cards than there are here, which is not this launcher's concern.
        {"settings": {"model": mllama, "device": "cuda", "data_parallel_size": 64}, "roles": ["guard"]},
    ]
    finished = subprocess.run(
        [sys.executable, "-P", find_spec("support.launcher_probe").origin, *map(json.dumps, orders)],
        env={name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert finished.returncode == 0, finished.stderr
    *prepared, control = map(json.loads, finished.stdout.splitlines())
    assert [(each["calls"], each["threads"]) for each in prepared] == [([], 1)] * len(orders)
    assert [each["device"] for each in prepared] == ["cuda", "cuda", "cpu", "cuda"]
    assert ["engine" in each["roles"] for each in prepared] == [True, True, True, False]
    assert control["calls"]
    assert control["threads"] > 1


class HostWork(TorchDispatchMode):
    """Counts the elements that operators write on the host."""

    num_elements = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_cpu and result.is_floating_point():
            self.num_elements += 0 if operator.is_view else result.numel()
        return result


def test_a_device_fuses_and_converts_the_weights_itself():
    config = config_of("llama", dtype="float16")
    model = map_checkpoint(config.target.family, config.target.folder)
    with HostWork() as work:
        Weights.load(config, model, None, 0, torch.device("meta"))
    assert work.num_elements < model.config.hidden_size
