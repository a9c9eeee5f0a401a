"""What a step asks of a GPU: how many launches and waits, and that no tensor is on the wrong device."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from selfright.contract.jobs import Job, Sampling
from selfright.contract.model import Capacity
from selfright.engine.kernels.checks import KernelChecks
from selfright.engine.kernels.cuda.attention import TritonAttention
from selfright.engine.kernels.kv_pool import FIRST_JOB_PAGE
from selfright.engine.models import graphs
from selfright.engine.models.layers import SelfAttentionLayer
from selfright.engine.runner import Runner
from selfright.engine.scheduling.scheduler import Budget, Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import Sequence
from support.decoders import PAGE, decode_steps, load
from support.meta_device import META, watching_device

SAMPLINGS = {
    "llama": Sampling(temperature=0.6, top_p=0.9),
    "qwen2": Sampling(temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.05),
    "qwen3": Sampling(temperature=0.6, top_p=0.95, top_k=20),
}


@pytest.fixture
def log(monkeypatch):
    # A replay launches what the capture did, so here a replay is another pass.
    monkeypatch.setattr(graphs, "GraphCapturer", lambda: SimpleNamespace(capture=lambda compute: compute))
    monkeypatch.setattr(graphs, "_BUCKETS", (1, 8, 256))
    with watching_device() as log:
        yield log


def with_graphs(model, max_rows):
    replays = graphs.DecodeGraphs(model, max_rows, max_keys=3 * PAGE, max_image_keys=2 * PAGE)
    assert replays.capture(KernelChecks(META, may_fall_back=False))
    return model.with_run(replays.run)


@pytest.mark.parametrize(("name", "has_graphs"), [("llama", False), ("qwen2", True), ("qwen3", True)])
def test_a_decode_step_waits_once_and_launches_nine_kernels_a_layer(name, has_graphs, log, monkeypatch):
    model = load(name, TritonAttention, META, 32, dtype="bfloat16")[0]
    runner = Runner(with_graphs(model, 256) if has_graphs else model, model.num_logits)
    layers, run_layer = [], SelfAttentionLayer.__call__

    def counted(*arguments):
        before = len(log.launches)
        update = run_layer(*arguments)
        layers.append(log.launches[before:])
        return update

    monkeypatch.setattr(SelfAttentionLayer, "__call__", counted)
    for num_rows in (1, 256):
        scheduler = Scheduler(Capacity(32, 600), FIRST_JOB_PAGE, Budget(8192, 256), SchedulerConfig(256))
        for index in range(num_rows):
            job = Job(prompt_ids=[9 + index] * 32, seed=index, max_tokens=9, sampling=SAMPLINGS[name])
            scheduler.add(Sequence(index, job))
        assert not scheduler.update(runner.run(scheduler.schedule()))
        for _ in range(2):  # the first begins a page
            del log.waits[:], layers[:]
            step = scheduler.schedule()
            assert not scheduler.update(runner.run(step))
            assert (step.num_tokens, log.waits) == (num_rows, ["download"])
            assert len(layers) == model.shape.num_layers
            assert all(len(launches) <= 9 and "paged_attention" in launches for launches in layers), layers


@pytest.mark.parametrize(("name", "num_axes"), [("qwen3_vl", 3), ("mllama", 1)])
def test_prompts_drafts_and_images_keep_every_tensor_on_the_device(name, num_axes, log):
    model = load(name, TritonAttention, META, dtype="bfloat16")[0]
    for each in (model, with_graphs(model, 8)):

        def run(*arguments, each=each):
            log.waits.clear()
            hidden = each.run(*arguments)
            assert not log.waits
            return hidden

        assert decode_steps(run, each, num_axes).is_meta


def test_the_log_notices_a_stray_tensor_and_each_kind_of_wait(log):
    rows = torch.empty(4, 4, device=META)
    with pytest.raises(AssertionError, match="index mixes devices"):
        rows[torch.arange(2)]
    rows.tolist()
    rows.sum().item()
    torch.ones(2).to(META, non_blocking=True)
    torch.ones(2).pin_memory().to(META, non_blocking=True)
    assert log.waits == ["download", "_local_scalar_dense", "upload"]


@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
def test_the_general_backbone_keeps_its_tensors_on_the_device(name, log):
    model = load(name, TritonAttention, META, dtype="bfloat16", model_impl="transformers")[0]
    assert model.logits(decode_steps(model.run, model)).is_meta
