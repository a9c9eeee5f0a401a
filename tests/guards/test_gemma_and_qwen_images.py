"""The guards before Gemma 3, Gemma 4 and Qwen3.5: published templates, unsplit images and other media."""

import json
import shutil

import pytest

from selfright.cli.launcher.conflicts import find_conflicts
from selfright.cli.launcher.loading import facts_for
from selfright.contract.checks import Check
from selfright.contract.errors import Code, Refusal
from selfright.contract.model import Capacity
from selfright.contract.settings import Settings
from selfright.engine.planning.config import EngineConfig
from selfright.gateway.apis import APIS
from selfright.guards.loading import load_guard
from support import oracle
from support.checkpoints import checkpoint
from support.decoders import config_of
from support.pictures import image_part, picture
from support.published import published_templates
from support.replies import text_part

# Later Qwen releases keep the architecture.
MODELS = {"gemma3": "gemma3", "gemma4": "gemma4-moe"} | dict.fromkeys(
    ["qwen3_5", "qwen3_6", "qwen3_8"], "qwen3_5"
)
TEMPLATES = {
    name: model for start, model in MODELS.items() for name in published_templates() if name.startswith(start)
}
WIDE, TALL = image_part(picture(300, 200)), image_part(picture(90, 260, seed=1))


def user(*parts):
    return {"role": "user", "content": list(parts)}


def checker(name, **settings):
    config = config_of(name).changed(**settings)
    guard = load_guard(facts_for(config), config.limits)

    def check(*messages):
        body = json.dumps({"messages": messages}).encode()
        return guard.check(Check("chat", body, Capacity(32, 10_000)), APIS, lambda attempt: None).jobs[0]

    return check


def placeholders_in(job, name):
    image_token_id = config_of(name).target.family.config.image_token_id
    return [position for position, token_id in enumerate(job.prompt_ids) if token_id == image_token_id]


def covered_by_spans(job):
    return [position for span in job.image_spans for position in range(span.start, span.stop)]


@pytest.mark.parametrize(("template", "name"), TEMPLATES.items())
def test_a_published_template_places_images_as_in_transformers(template, name):
    source = published_templates()[template]
    check = checker(name, chat_template=source)
    messages = [
        {"role": "system", "content": "Be brief."},
        user(text_part("Look at this."), WIDE, text_part("Well?")),
        {"role": "assistant", "content": "I see it."},
        user(TALL, WIDE),
    ]
    expected = oracle.load_processor(checkpoint(name)).apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, tokenize=True
    )
    job = check(*messages)
    assert [job.prompt_ids] == expected
    assert covered_by_spans(job) == placeholders_in(job, name)

    # Most of them would drop an image in a tool's result, or raise an error.
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [text_part("Here."), TALL]}
    with_tool = check(user(WIDE), {"role": "assistant", "tool_calls": [call]}, result)
    assert [span.key for span in with_tool.image_spans] == [span.key for span in job.image_spans[:2]]
    assert covered_by_spans(with_tool) == placeholders_in(with_tool, name)


@pytest.mark.parametrize(
    ("name", "typed"),
    [("gemma3", "<start_of_image><image_soft_token>"), ("gemma4", "<|image><|image|><|audio|><|video|>")],
)
def test_a_placeholder_that_a_caller_types_stays_text(name, typed):
    job = checker(name)(user(text_part(typed), WIDE))
    assert covered_by_spans(job) == placeholders_in(job, name)
    assert typed in oracle.load_tokenizer(checkpoint(name)).decode(job.prompt_ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", ["input_audio", "audio_url", "video_url"])
def test_audio_and_video_are_refused_by_name(kind):
    with pytest.raises(Refusal, match=kind) as refusal:
        checker("gemma4")(user({"type": kind, kind: {"url": "data:,"}}))
    assert refusal.value.problem.code == Code.UNSUPPORTED_PARAMETER


def test_an_image_whose_tokens_see_each_other_must_fit_one_step():
    (span,) = checker("gemma3", max_num_batched_tokens=36)(user(WIDE)).image_spans
    assert (span.length, span.is_bidirectional) == (36, True)
    with pytest.raises(Refusal, match="--max-num-batched-tokens 36") as refusal:
        checker("gemma3", max_num_batched_tokens=35)(user(WIDE))
    assert refusal.value.problem.code == Code.IMAGE_EXCEEDS_BATCH_BUDGET
    (span,) = checker("gemma4", max_num_batched_tokens=35)(user(WIDE)).image_spans
    assert (span.length, span.is_bidirectional) == (126, False)


def test_the_default_step_grows_to_hold_such_an_image_and_a_smaller_one_gets_a_warning():
    config = config_of("gemma4-moe").changed(mm_processor_kwargs={"max_soft_tokens": 1120})
    assert config.limits.max_num_batched_tokens == 1120
    assert not find_conflicts(facts_for(config), config)
    config = config.changed(max_num_batched_tokens=1119)
    (conflict,) = find_conflicts(facts_for(config), config)
    assert (conflict.is_fatal, "--max-num-batched-tokens 1120" in conflict.message) == (False, True)


def test_a_folder_without_its_image_processor_gets_a_warning_that_names_the_file(tmp_path):
    folder = shutil.copytree(
        checkpoint("gemma3"), tmp_path / "model", ignore=shutil.ignore_patterns("*processor*")
    )
    config = EngineConfig.read(Settings(model=str(folder), device="cpu"))
    (conflict,) = find_conflicts(facts_for(config), config)
    assert (conflict.is_fatal, "preprocessor_config.json" in conflict.message) == (False, True)
