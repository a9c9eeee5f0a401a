"""Each family lays images out, encodes them and positions them exactly as transformers does."""

import copy
import functools
import json
import random
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText

from selfright.contract.errors import StartupError
from selfright.contract.images import ImageSpan
from selfright.engine.device.tensors import to_array, to_tensor
from selfright.engine.families import family_for
from selfright.engine.families.base import Family, VisionFamily
from support import oracle
from support.checkpoints import GENERAL_VISION_MODELS, TEXT_MODELS, VISION_MODELS, checkpoint
from support.pictures import picture

QWEN_MODELS = ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
ALL_VISION_MODELS = VISION_MODELS + GENERAL_VISION_MODELS
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 64}
SIZES = [(150, 200), (640, 481), (1, 1), (3, 3), (260, 20), (20, 260), (50, 100), (2560, 1669)]
STRIPS = [(1, 5000), (5000, 1), (7, 60000), (3_000_000, 2)]


def family_at(folder, **processor_kwargs):
    return family_for(folder, AutoConfig.from_pretrained(folder), processor_kwargs)


@functools.cache
def family_of(name):
    return family_at(checkpoint(name))


def edited_copy(name, folder, file, edit):
    """A checkpoint with a change to one of its JSON files."""
    shutil.copytree(checkpoint(name), folder, dirs_exist_ok=True)
    settings = json.loads((folder / file).read_text())
    edit(settings)
    (folder / file).write_text(json.dumps(settings))
    return folder


@torch.inference_mode()
def encode(family, model, layout):
    return torch.cat(family.encode(model, layout.units))


def reference_inputs(folder, image, **processor_kwargs):
    processor = oracle.load_processor(folder)
    return processor(images=[image], text=[processor.image_token], return_tensors="pt", **processor_kwargs)


@torch.inference_mode()
def reference_features(model, inputs):
    if "aspect_ratio_ids" in inputs:
        names = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")
        states = model.model.vision_model(*(inputs[name] for name in names)).last_hidden_state
        return model.model.multi_modal_projector(states).flatten(0, -2)
    names = ("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw", "image_position_ids")
    output = model.model.get_image_features(**{name: inputs[name] for name in names if name in inputs})
    if "token_type_ids" in inputs:  # Gemma 3 gives each crop as an image
        return output.pooler_output.flatten(0, 1)
    deepstack = [blocks[0] for blocks in output.get("deepstack_features", [])]
    return torch.cat([output.pooler_output[0], *deepstack], dim=-1)


def assert_matches_transformers(folder, image, **processor_kwargs):
    family, model = family_at(folder, **processor_kwargs), oracle.load_model(folder)
    inputs = reference_inputs(folder, image, **processor_kwargs)

    layout = family.lay_out(image, cheapest=False)

    tokenizer = oracle.load_tokenizer(folder)
    ours = tokenizer.encode(layout.text, add_special_tokens=False)
    assert ours == [token for token in inputs["input_ids"][0].tolist() if token != tokenizer.bos_token_id]
    assert ours.count(model.config.image_token_id) == sum(layout.lengths)
    assert {unit.pixels.dtype for unit in layout.units} == {"uint8"}
    torch.testing.assert_close(
        encode(family, model, layout), reference_features(model, inputs), atol=1e-4, rtol=1e-4
    )
    if family.cross_slots_per_image:
        real_share = inputs["aspect_ratio_mask"].float().mean().item()
        assert layout.units[0].geometry[0] == real_share * family.cross_slots_per_image


def assert_encodable(name, layout):
    family, model = family_of(name), oracle.load_model(checkpoint(name))
    assert layout.text.count(family.placeholder_token) == sum(layout.lengths)
    for unit, length in zip(layout.units, layout.lengths, strict=True):
        with torch.inference_mode():
            (features,) = family.encode(model, [unit])
        assert features.shape == (family.cross_slots_per_image or length, family.feature_width)
        assert features.isfinite().all()


def cost(family, size, *, cheapest=False):
    """Prompt tokens, or for cross-attention the rows that the decoder reads."""
    layout = family.lay_out(Image.new("RGB", size), cheapest=cheapest)
    return layout.units[0].geometry[0] if family.cross_slots_per_image else sum(layout.lengths)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("name", ALL_VISION_MODELS)
def test_tokens_and_features_equal_transformers(name, size):
    assert_matches_transformers(checkpoint(name), picture(*size, seed=1))


@pytest.mark.parametrize(
    ("name", "processor_kwargs"),
    [
        ("idefics3", {"size": {"longest_edge": 100}}),
        ("idefics3", {"do_image_splitting": False}),
        ("llava", {"do_normalize": False, "resample": 0}),
        ("mllama", {"image_mean": [0.1, 0.2, 0.3], "rescale_factor": 0.002}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 784, "longest_edge": 7840}}),
        ("qwen3_vl", {"max_pixels": 10240, "resample": 2}),
        ("qwen3_vl", {"min_pixels": 200_000}),
        ("gemma3", PAN_AND_SCAN),
        ("gemma4", {"max_soft_tokens": 280}),
    ],
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_processor_kwargs_mean_what_they_do_in_transformers(name, processor_kwargs):
    assert_matches_transformers(checkpoint(name), picture(300, 200), **processor_kwargs)


@pytest.mark.parametrize("name", ["idefics3", "llava_next", "mllama", "gemma3", "gemma4"])
def test_a_hairline_equals_transformers_where_it_can_take_one(name):
    assert_matches_transformers(checkpoint(name), picture(5000, 1))


@pytest.mark.parametrize("size", STRIPS, ids=str)
@pytest.mark.parametrize("name", [*VISION_MODELS, "gemma3", "gemma4"])
def test_any_strip_is_laid_out_in_little_memory(name, size):
    family, image = family_of(name), picture(*size)
    tracemalloc.start()
    try:
        layouts = [family.lay_out(image, cheapest=cheapest) for cheapest in (False, True)]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 64 * 2**20
    for layout in layouts:
        assert_encodable(name, layout)


def test_llava_keeps_the_middle_of_a_strip():
    strip = Image.new("RGB", (5001, 11), "blue")
    strip.paste("red", (2490, 0, 2511, 11))
    pixels = to_tensor(family_of("llava").lay_out(strip, cheapest=False).units[0].pixels)
    assert pixels.flatten(2).unique(dim=2).flatten().tolist() == [255, 0, 0]


def test_llava_pads_to_a_square_if_its_processor_does(tmp_path):
    padding = {"image_processor_type": "LlavaImageProcessor", "do_pad": True}
    folder = edited_copy("llava", tmp_path, "preprocessor_config.json", lambda file: file.update(padding))
    assert_matches_transformers(folder, picture(900, 30))
    assert cost(family_at(folder), (1_000_000, 1)) == 576


def test_llava_can_keep_the_class_token(tmp_path):
    def keep(file):
        file["vision_feature_select_strategy"] = "full"

    folder = edited_copy("llava", tmp_path, "config.json", keep)
    processor_file = folder / "processor_config.json"
    processor_file.write_text(processor_file.read_text().replace("default", "full"))
    assert_matches_transformers(folder, picture(90, 60))


def test_smolvlm_is_idefics3_by_another_name(tmp_path):
    def rename(file):
        file["model_type"], file["vision_config"]["model_type"] = "smolvlm", "smolvlm_vision"

    folder, image = edited_copy("idefics3", tmp_path, "config.json", rename), picture(200, 90)
    family, model = family_at(folder), AutoModelForImageTextToText.from_pretrained(folder)
    assert type(model).__name__ == "SmolVLMForConditionalGeneration"
    torch.testing.assert_close(
        encode(family, model, family.lay_out(image, cheapest=False)),
        reference_features(model, reference_inputs(checkpoint("idefics3"), image)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_llava_next_costs_what_the_published_model_does():
    family = family_of("llava_next")
    assert cost(family, (2560, 1669)) == 2144
    assert cost(family, family.costliest_image_size()) == 2928


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("idefics3", 16),
        ("llava", 576),
        ("llava_next", 577),
        ("mllama", 17),
        ("gemma3", 36),
        ("gemma4", 64),
        *((q, 64) for q in QWEN_MODELS),
    ],
)
def test_the_cheapest_layout(name, expected):
    assert cost(family_of(name), (1000, 1000), cheapest=True) == expected
    assert_encodable(name, family_of(name).lay_out(picture(900, 500), cheapest=True))


@pytest.mark.parametrize(
    ("name", "processor_kwargs"),
    [
        *((name, {}) for name in (*VISION_MODELS, "gemma4")),
        ("gemma3", PAN_AND_SCAN),
        ("idefics3", {"size": {"longest_edge": 130}}),
        ("qwen2_5_vl", {"max_pixels": 257 * 28**2}),
        ("qwen2_5_vl", {"max_pixels": 20 * 28**2}),
        ("qwen2_5_vl", {"min_pixels": 256 * 28**2}),
    ],
)
def test_no_image_costs_more_than_the_costliest(name, processor_kwargs):
    family, chance = family_at(checkpoint(name), **processor_kwargs), random.Random(0)
    sizes = [(round(1500 ** chance.random()), round(1500 ** chance.random())) for _ in range(40)]
    sizes += [(700, 700), (336, 1008), (200, 1), (7196, 41), (12000, 60)]
    assert max(cost(family, size) for size in sizes) <= cost(family, family.costliest_image_size())


@pytest.mark.parametrize("name", QWEN_MODELS)
def test_positions_equal_transformers(name):
    family, processor = family_of(name), oracle.load_processor(checkpoint(name))
    images = [picture(300, 100), picture(64, 200), picture(1, 1)]
    inputs = processor(
        images=images, text=[f"{family.image_token}a{family.image_token} and then {family.image_token}?"]
    )
    ids, spans = inputs["input_ids"][0], []
    for image in images:
        _, (unit,), (length,), _ = family.lay_out(image, cheapest=False)
        start = ids.index(processor.image_token_id, spans[-1].stop if spans else 0)
        spans.append(ImageSpan("", start, length, unit.geometry))

    expected, _ = oracle.load_model(checkpoint(name)).model.get_rope_index(
        **{
            key: torch.tensor(np.array(inputs[key]))
            for key in ("input_ids", "mm_token_type_ids", "image_grid_thw")
        }
    )
    assert family.positions(tuple(spans), len(ids)).tolist() == expected[:, 0].tolist()
    assert family.positions((), 5) is None


class OpaqueLinear(nn.Module):
    """Like a prepacked layer, it shows no weight."""

    def __init__(self, linear):
        super().__init__()
        self.forward = linear.forward


@pytest.mark.parametrize("name", VISION_MODELS)
def test_encoding_needs_only_the_tower_however_it_was_prepared(name):
    family, original = family_of(name), oracle.load_model(checkpoint(name))
    layout = family.lay_out(picture(200, 150), cheapest=False)
    model = copy.deepcopy(original).to(torch.bfloat16)
    for child_name, child in family.tower(original).named_children():
        prepared = copy.deepcopy(child)
        setattr(
            family.tower(model),
            child_name,
            prepared.to("meta") if child is original.get_decoder() else prepared.double(),
        )
    for parent in list(family.tower(model).modules()):
        for child_name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, child_name, OpaqueLinear(child))

    features = encode(family, model, layout)

    assert features.dtype == torch.float64
    torch.testing.assert_close(features.float(), encode(family, original, layout), atol=1e-2, rtol=0)


@pytest.mark.parametrize("name", [*VISION_MODELS, "gemma3", "gemma4"])
def test_encoder_shape_is_what_the_tower_runs(name):
    family, model = family_of(name), oracle.load_model(checkpoint(name))
    unit = family.lay_out(picture(500, 400), cheapest=False).units[0]
    block = next(m for m in model.modules() if type(m).__name__.endswith(("EncoderLayer", "VisionBlock")))
    seen = []
    with block.register_forward_hook(lambda _, __, output: seen.append(output.shape)), torch.inference_mode():
        family.encode(model, [unit])
    assert family.encoder_shape(unit) == (1, *seen[0][:-1])[-2:]


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("idefics3", (1, 2, 3)),
        ("llava", None),
        ("llava_next", None),
        ("mllama", (1, 1, 2)),
        ("qwen2_5_vl", (1, 4, 8)),
        ("qwen3_vl", (1, 4, 6)),
        ("gemma3", None),
        ("gemma4-moe", None),
    ],
)
@pytest.mark.parametrize("batched", [False, True])
def test_precomputed_features_stand_where_the_image_would(name, grid, batched):
    family, model = family_of(name), oracle.load_model(checkpoint(name))
    from_pixels = family.lay_out(picture(110, 55), cheapest=False)
    features = encode(family, model, from_pixels)

    layout = family.lay_out_features(to_array(features[None] if batched else features), grid)

    assert layout._replace(units=[]) == from_pixels._replace(units=[])
    assert torch.equal(torch.cat([to_tensor(unit.features) for unit in layout.units]), features)
    assert all(unit.pixels is None for unit in layout.units)
    geometry, expected = layout.units[0].geometry, from_pixels.units[0].geometry
    assert geometry == {"llava_next": (), "gemma4-moe": (), "mllama": expected[:1]}.get(name, expected)


def test_mllama_pads_features_that_have_only_their_real_tiles():
    (unit,) = family_of("mllama").lay_out_features(to_array(torch.ones(3, 17, 64)), None).units
    assert unit.geometry == (51,)
    assert to_tensor(unit.features)[:, 0].tolist() == [1] * 51 + [0] * 17


@pytest.mark.parametrize(
    ("name", "shape", "grid", "complaint"),
    [
        ("llava", (576, 63), None, "rows, 64"),
        ("llava", (2, 576, 64), None, "for one image"),
        ("llava", (64,), None, "rows, 64"),
        ("idefics3", (17, 64), None, "tiles, 16, 64"),
        ("idefics3", (64, 16), None, "tiles, 16, 64"),
        ("idefics3", (5, 16, 64), None, "image_grid_thw"),
        ("idefics3", (5, 16, 64), (1, 2, 3), "not 5 tiles"),
        ("mllama", (5, 17, 64), None, "at most 4 tiles"),
        ("mllama", (2, 17, 64), (1, 2, 2), "at most 2 tiles"),
        ("qwen2_5_vl", (4, 128), None, "image_grid_thw"),
        ("qwen2_5_vl", (4, 128), (1, 4, 6), "product is 16"),
        ("qwen2_5_vl", (4, 128), (1, 1, 16), "multiples of 2"),
        ("qwen2_5_vl", (4, 128), (2, 2, 4), "image_grid_thw"),
        ("qwen3_vl", (4, 64), (1, 4, 4), "rows, 192"),
    ],
)
def test_features_that_do_not_fit_are_refused(name, shape, grid, complaint):
    with pytest.raises(ValueError, match=complaint):
        family_of(name).lay_out_features(to_array(torch.zeros(shape)), grid)


@pytest.mark.parametrize("name", TEXT_MODELS)
def test_text_models_need_no_family_of_their_own(name):
    assert type(family_of(name)) is Family


def test_an_architecture_that_is_no_causal_language_model_is_refused_by_name(tmp_path):
    AutoConfig.for_model("t5", architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"T5ForConditionalGeneration \(model type t5\).*--engine vllm"):
        family_at(tmp_path)


def test_a_known_architecture_with_an_unknown_tower_is_refused_by_name(tmp_path):
    replacement = {"vision_config": {"model_type": "pixtral"}}
    folder = edited_copy("llava", tmp_path, "config.json", lambda file: file.update(replacement))
    with pytest.raises(StartupError, match="of type pixtral"):
        family_at(folder)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5"])
def test_a_model_that_is_often_saved_for_text_alone_needs_no_image_processor(tmp_path, name):
    shutil.copy(checkpoint(name) / "config.json", tmp_path)
    family = family_at(tmp_path)
    assert not isinstance(family, VisionFamily)
    assert family.replaced_ids == family_of(name).replaced_ids


def test_gemma4_without_a_tower_is_a_text_model(tmp_path):
    folder = edited_copy("gemma4", tmp_path, "config.json", lambda file: file.update(vision_config=None))
    assert not isinstance(family_at(folder), VisionFamily)


def test_a_missing_image_processor_is_named(tmp_path):
    shutil.copy(checkpoint("llava") / "config.json", tmp_path)
    with pytest.raises(StartupError, match=r"preprocessor_config\.json"):
        family_at(tmp_path)


@pytest.mark.parametrize(
    ("name", "processor_kwargs", "complaint"),
    [
        ("idefics3", {"num_crops": 4}, r"cannot set num_crops .* do_image_splitting"),
        ("mllama", {"max_image_tiles": 8}, "cannot set max_image_tiles"),
        ("idefics3", {"size": "large"}, "does not work"),
        ("idefics3", {"do_image_splitting": "no"}, "does not work"),
        ("qwen3_vl", {"max_pixels": 0}, "positive integers"),
        ("gemma4-moe", {"max_soft_tokens": 100}, "must be one of"),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 0}, "does not work"),
        ("qwen3_vl", {"resample": 99}, "does not work"),
        ("llava", {"image_std": [1, 0, 1]}, "must be positive"),
        ("llava", {"image_mean": [1, 2]}, "one number or three"),
    ],
)
def test_bad_processor_kwargs_stop_the_start(name, processor_kwargs, complaint):
    with pytest.raises(StartupError, match=complaint):
        family_at(checkpoint(name), **processor_kwargs)


_COUNT_THREADS = """
import sys, pathlib, psutil, PIL.Image, torch, transformers
from selfright.engine.families import family_for
torch.set_num_threads(2)
before = psutil.Process().num_threads()
for folder in map(pathlib.Path, sys.argv[1:]):
    family = family_for(folder, transformers.AutoConfig.from_pretrained(folder), {})
    family.lay_out(PIL.Image.new("RGB", family.costliest_image_size()), cheapest=False)
print(psutil.Process().num_threads() - before)
"""


def test_planning_needs_no_weights_and_starts_no_threads(tmp_path):
    without_weights = shutil.ignore_patterns("*.safetensors")
    folders = [
        shutil.copytree(checkpoint(n), tmp_path / n, ignore=without_weights) for n in ALL_VISION_MODELS
    ]
    assert subprocess.check_output([sys.executable, "-c", _COUNT_THREADS, *folders], text=True) == "0\n"
