"""The tower encodes units in batches, and their features reach the decoder without leaving the device."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from selfright.contract.images import ImageSpan
from selfright.contract.jobs import Job
from selfright.contract.model import Capacity
from selfright.engine import batch
from selfright.engine.kernels.attention import AttentionBackend
from selfright.engine.models.model import Models
from selfright.engine.models.weights import Weights, map_checkpoint
from selfright.engine.runner import Runner
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import ImageInput, Sequence
from support import oracle
from support.checkpoints import GENERAL_VISION_MODELS, VISION_MODELS, checkpoint
from support.decoders import CPU, config_of
from support.pictures import picture


@pytest.fixture(autouse=True)
def as_in_an_engine():
    with torch.inference_mode():
        yield


def loaded(name):
    config = config_of(name, dtype="float32")
    model = map_checkpoint(config.target.family, config.target.folder)
    return config.target.vision, Weights.load(config, model, None, 0, CPU)


def units_of(family, *sizes):
    return [unit for size in sizes for unit in family.lay_out(picture(*size), cheapest=False).units]


def count_attention_calls(tower, units):
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
        tower.encode(units)
    return attention.call_count


@pytest.mark.parametrize("name", VISION_MODELS + GENERAL_VISION_MODELS)
def test_a_batch_gives_what_transformers_tower_gives_for_each_unit(name):
    family, weights = loaded(name)
    units = units_of(family, (300, 200), (90, 260))
    assert len(weights.tower.batches(units)) == 1
    for unit, features in zip(units, weights.tower.encode(units), strict=True):
        (alone,) = family.encode(oracle.load_model(checkpoint(name)), [unit])
        torch.testing.assert_close(features, alone, atol=1e-4, rtol=1e-4)


def test_windows_and_tiles_share_their_attention_calls():
    family, weights = loaded("qwen2_5_vl")
    # 16 whole windows, and then 12 with cut ones at two edges. Two of the three layers have windows.
    assert count_attention_calls(weights.tower, units_of(family, (448, 448))) == 3
    assert count_attention_calls(weights.tower, units_of(family, (364, 280))) == 1 + 2 * 4
    family, weights = loaded("idefics3")
    tiles = units_of(family, (300, 300))
    assert (len(tiles), count_attention_calls(weights.tower, tiles)) == (10, 2)


def test_a_batch_has_a_bound():
    family, weights = loaded("llava")
    assert [len(each) for each in weights.tower.batches(units_of(family, (50, 50)) * 20)] == [14, 6]


def test_features_stay_on_the_device_until_the_decoder_has_read_them():
    family, weights = loaded("llava")
    (unit,) = units_of(family, (50, 50))
    capacity = Capacity(256, 4)
    model = Models.allocate(weights, AttentionBackend, capacity).target

    def prefill(features):
        job = Job(prompt_ids=[5] * 600, seed=0, max_tokens=1, image_spans=(ImageSpan("a", 3, 576),))
        image = ImageInput("a", unit, features)
        sequence, runner = Sequence(0, job, {"a": image}), Runner(model, model.num_logits, weights.tower)
        scheduler = Scheduler(capacity, 2, Budget(256, 1), SchedulerConfig(1))
        scheduler.add(sequence)
        with patch.object(batch, "to_tensor", wraps=batch.to_tensor) as from_bytes:
            while not sequence.finish_reason:
                assert not scheduler.update(runner.run(scheduler.schedule()))
        assert not runner._features
        return sequence.token_ids[-1], image.features, from_bytes.call_count

    token_id, for_the_journal, num_conversions = prefill(None)
    assert num_conversions == 0
    assert prefill(for_the_journal) == (token_id, for_the_journal, 3)
