"""Values as people type them."""

import pytest

from selfright.cli.settings.flags import FIELDS
from selfright.cli.settings.values import convert, unfold_speculative_config
from selfright.contract.errors import StartupError


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("max_model_len", "32k", 32_000),
        ("max_model_len", "32K", 32_768),
        ("max_model_len", "25.6k", 25_600),
        ("max_model_len", "8.2M", int(8.2 * 2**20)),
        ("kv_cache_memory_bytes", "4GiB", 4 * 2**30),
        ("kv_cache_memory_bytes", "4Gi", 4 * 2**30),
        ("kv_cache_memory_bytes", "1.5 GB", 1_500_000_000),
        ("kv_cache_memory_bytes", "4.1GB", 4_100_000_000),
        ("enforce_eager", "Yes", True),
        ("enforce_eager", "True", True),
        ("enforce_eager", "0", False),
        ("limit_mm_per_prompt", "image=1, video=0", {"image": 1, "video": 0}),
        ("limit_mm_per_prompt", '{"image": 3}', {"image": 3}),
        ("mm_processor_kwargs", "do_image_splitting=False", {"do_image_splitting": False}),
        ("mm_processor_kwargs", {"size": {"longest_edge": "512"}}, {"size": {"longest_edge": 512}}),
        ("allowed_origins", ['["*"]'], ("*",)),
        ("allowed_media_domains", ["a.example, b.example"], ("a.example", "b.example")),
        ("api_key", "one,two", ("one", "two")),
        ("api_key", ["one,two"], ("one,two",)),
    ],
)
def test_forms(name, typed, value):
    assert convert(FIELDS[name], typed, "--flag") == value


@pytest.mark.parametrize(
    ("name", "typed", "reason"),
    [
        ("port", "http", "'http': expected a whole number"),
        ("port", "70000", "<= 65535"),
        ("seed", str(2**64), "expected a whole number <="),
        ("hang_timeout", "nan", "expected a number > 0"),
        ("gpu_memory_utilization", "90", "expected a number <= 1"),
        ("enforce_eager", "maybe", "expected true or false"),
        ("dtype", "fp16", "choose from auto, float32"),
        ("limit_mm_per_prompt", "{image: 1}", "put single quotes around it"),
        ("limit_mm_per_prompt", "video=1", "only image"),
        ("max_model_len", "0", ">= 1, or auto"),
        ("max_model_len", "-2", "auto or -1"),
        ("default_chat_template_kwargs", "name=a,b", "use JSON for a value that holds one"),
        ("hf_token", "secret\nmore", "one word"),
        ("api_key", [""], "must not be empty"),
        ("api_key", "[]", "must not be empty"),
        ("api_key", ["secret "], "end with a space"),
        ("api_key", "[secret", "not valid JSON"),
    ],
)
def test_a_bad_value_gets_its_reason_and_a_key_is_not_quoted(name, typed, reason):
    with pytest.raises(StartupError, match=f"^--flag is .*{reason}") as raised:
        convert(FIELDS[name], typed, "--flag")
    assert "secret" not in str(raised.value)


def test_speculative_config():
    def unfold(text):
        return unfold_speculative_config(text, "--speculative-config")

    assert unfold('{"method": "ngram", "prompt_lookup_min": 3}') == {
        "speculative_model": "[ngram]",
        "ngram_prompt_lookup_min": 3,
    }
    assert unfold('{"model": "a/b", "num_speculative_tokens": 2}') == {
        "speculative_model": "a/b",
        "num_speculative_tokens": 2,
    }
    for text, reason in {
        '{"method": "eagle"}': "use ngram or draft_model",
        '{"num_speculative_tokens": 2}': 'needs a draft "model"',
        '{"model": "a/b", "depth": 2}': "has 'depth'; it takes method, model",
    }.items():
        with pytest.raises(StartupError, match=reason):
            unfold(text)
