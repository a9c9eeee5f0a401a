"""With --engine vllm: which flags reach vLLM and in what form, from each source."""

import json
import shlex

import msgspec
import pytest

from selfright.cli.main import parser_for
from selfright.cli.settings.sources import read_settings
from selfright.contract.errors import StartupError


@pytest.fixture
def read(tmp_path):
    def read(line="", file=None, **environment):
        if file is not None:
            (tmp_path / "config.yaml").write_text(file)
            line += f" --config {tmp_path / 'config.yaml'}"
        return read_settings(vars(parser_for("serve").read(shlex.split(line))), environment)

    return read


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-q awq --kv_cache_dtype fp8", ["--quantization=awq", "--kv-cache-dtype=fp8"]),
        (
            "-pp 2 -ep -O3",
            ["--pipeline-parallel-size=2", "--enable-expert-parallel", "--optimization-level=3"],
        ),
        ("--no-async-scheduling --enable-lora", ["--no-async-scheduling", "--enable-lora"]),
        ("--enable-eplb --no-enable_dbo --port 1", ["--enable-eplb", "--no-enable-dbo"]),
        ("--watermark -0.5 --ignore-patterns a b", ["--watermark=-0.5", "--ignore-patterns", "a", "b"]),
        ("--cudagraph-capture-sizes 1 2", ["--cudagraph-capture-sizes", "1", "2"]),
        (
            "-cc.mode=3 -cc.custom_ops+ a,b",
            ["--compilation-config.mode=3", "--compilation-config.custom_ops+=a,b"],
        ),
        ("--eplb-config.window_size 1k", ["--eplb-config.window_size=1k"]),
        ("""--hf-overrides '{"a": "1"}'""", ['--hf-overrides={"a": "1"}']),
        (
            """--hf-overrides '{"a": "1"}' --hf-overrides.b.c 2""",
            ['--hf-overrides={"a": "1", "b": {"c": 2}}'],
        ),
        ("""-sc '{"method": "eagle3"}'""", ['--speculative-config={"method": "eagle3"}']),
        ("--num-gpu-blocks-override 9 --block-size 32", ["--num-gpu-blocks-override=9", "--block-size=32"]),
        ("--engine-args='--lora-dtype half' -q fp8", ["--lora-dtype", "half", "--quantization=fp8"]),
        ("-tp 2 --max-model-len 8k --api-key secret --chat-template t.jinja", []),
    ],
)
def test_vllms_flags_go_to_vllm(read, line, expected):
    settings, notices = read(f"org/model --engine vllm {line}")
    assert (list(settings.engine_args), settings.model, notices) == (expected, "org/model", [])


def test_the_strongest_source_gives_all_of_a_flag(read):
    file = """
        engine: vllm
        quantization: awq
        enable-eplb: true
        enable-dbo: false
        attention-config: {backend: FLASH_ATTN}
        compilation-config: {mode: 3, cudagraph_capture_sizes: [1, 2]}
    """
    settings, _ = read(
        "-ac.flash_attn_version 2", file, SELFRIGHT_QUANTIZATION="fp8", SELFRIGHT_LORA_DTYPE="half"
    )
    assert settings.engine_args == (
        "--quantization=fp8",
        "--enable-eplb",
        "--no-enable-dbo",
        "--attention-config.flash_attn_version=2",
        '--compilation-config={"mode": 3, "cudagraph_capture_sizes": [1, 2]}',
        "--lora-dtype=half",
    )


def test_settings_survive_the_file_through_which_chaos_passes_them(read):
    settings, _ = read("a/b --engine vllm -cc.custom_ops+ a,b --lora-modules name=/one path=/two")
    names = ("model", "engine", "engine_args", "lora_modules")
    assert (
        read(file=json.dumps({name: msgspec.structs.asdict(settings)[name] for name in names}))[0] == settings
    )


@pytest.mark.parametrize(
    "source",
    [
        {"line": "--lora-modules a=/one --lora-modules b=org/two"},
        {"line": """--lora-modules a=/one '{"name": "b", "path": "org/two", "base_model_name": "m"}'"""},
        {"file": "lora-modules: [a=/one, {name: b, path: org/two}]"},
        {"file": "lora-modules: {a: /one, b: org/two}"},
        {"SELFRIGHT_LORA_MODULES": "a=/one,b=org/two"},
    ],
)
def test_adapters_are_read_in_each_of_their_forms(read, source):
    assert read(**source, SELFRIGHT_ENGINE="vllm", SELFRIGHT_MODEL="m")[0].lora_modules == {
        "a": "/one",
        "b": "org/two",
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--engine vllm --tokenizer other", "--tokenizer is not supported: put the .* folder.$"),
        ("--engine vllm --logits-processors a:B", "--logits-processors is not supported"),
        ("--engine vllm --data-parallel-rank 1", "--data-parallel-rank is not supported: use --data-par"),
        ("--engine vllm --watermark-config.key 1", "Selfright's sampler chooses"),
        ("--engine vllm --engine-args='--max_model_len 5'", "give it outside --engine-args"),
        ("--engine vllm --lora-modules a=/one a=/two", "two adapters have the same name"),
        ("--engine vllm --lora-modules /one", "needs a name and a path"),
        ("m --engine vllm --lora-modules m=/one", "names both the model and an adapter"),
        ("-q awq", "use --engine vllm"),
        ("--lora-modules a=/one", "add --engine vllm"),
        ("--engine-python python", "add --engine vllm"),
        ("--enable-eplb", "no flag --enable-eplb.*add --engine vllm"),
    ],
)
def test_what_an_engine_would_not_honour_is_refused(read, line, message):
    with pytest.raises(StartupError, match=message):
        read(line)


def test_a_mistyped_key_does_not_go_to_vllm(read, capsys):
    with pytest.raises(SystemExit):
        read("--engine vllm --api-kye secret")
    assert "did you mean --api-key?" in capsys.readouterr().err
    with pytest.raises(StartupError, match="did you mean api-key"):
        read("--engine vllm", file="apikey: secret")
    settings, [notice] = read("--engine vllm", SELFRIGHT_APIKEY="secret")
    assert (settings.engine_args, "did you mean" in notice) == ((), True)
