"""`selfright check`, and the same checks as `serve` makes them before it touches a weight."""

import http.server
import json
import re
import shlex
import shutil
import threading
from typing import NamedTuple

import huggingface_hub.constants
import pytest
import torch

from selfright.cli.launcher import files, loading
from selfright.cli.main import main, parser_for
from selfright.cli.settings.sources import read_settings
from selfright.cli.settings.values import read_size
from selfright.contract.errors import StartupError
from selfright.contract.launching import Prepare
from selfright.engine.device.probe import Gpus
from selfright.engine.planning import config, footprint, sizing
from support.checkpoints import checkpoint
from support.server import Server

GIB = 2**30
SIZE = r"-?[\d.]+ [KMG]iB"


class Report(NamedTuple):
    exit_code: int
    text: str

    def sizes(self, label, column=0):
        """The sum of a column over the rows that begin so."""
        lines = [line.strip() for line in self.text.splitlines() if line.strip().startswith(label)]
        rows = [re.findall(SIZE, line.partition("  ")[2]) for line in lines]
        assert rows, self.text
        return sum(read_size(row[column]) for row in rows if column < len(row))

    def said(self, kind):
        return re.findall(rf"^{kind}: (.*)", self.text, re.MULTILINE)

    @property
    def cure(self):
        return shlex.split(re.search("it fits with `(.*)`", self.text)[1])

    @property
    def num_full_requests(self):
        return int(re.search(r"fit at once: (\d+)", self.text)[1])


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(config, "find_gpus", lambda: Gpus([]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*arguments):
        capsys.readouterr()
        exit_code = main(["check", *map(str, arguments)])
        return Report(exit_code, "".join(capsys.readouterr()))

    return run


@pytest.fixture
def refusal_of_serve(monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(files, "fetch_weights", lambda *_: pytest.fail("it went on to the weights"))

    def run(*arguments):
        settings, _ = read_settings(vars(parser_for("serve").read(list(map(str, arguments)))), {})
        with pytest.raises(StartupError) as raised:
            loading.load(Prepare(settings, ("guard", "engine")), lambda stage: None)
        return str(raised.value)

    return run


def described(name, folder, **changes):
    """A checkpoint's files without its weights."""
    shutil.copytree(
        checkpoint(name), folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True
    )
    config = json.loads((folder / "config.json").read_text())
    for key, value in changes.items():
        config[key] = config[key] | value if key.endswith("_config") and key in config else value
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def llama_90b(tmp_path_factory):
    """The dimensions of Llama 3.2 90B Vision."""
    text = {
        "vocab_size": 128256,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_hidden_layers": 100,
        "cross_attention_layers": list(range(3, 100, 5)),
        "max_position_embeddings": 131072,
    }
    vision = {
        "hidden_size": 1280,
        "intermediate_size": 5120,
        "attention_heads": 16,
        "num_hidden_layers": 32,
        "num_global_layers": 8,
        "intermediate_layers_indices": [3, 7, 15, 23, 30],
        "vision_output_dim": 7680,
        "image_size": 560,
    }
    folder = tmp_path_factory.mktemp("90b")
    return described("mllama", folder, text_config=text, vision_config=vision, dtype="bfloat16")


def test_the_90b_on_40_gib_cards(check, llama_90b):
    alone = check(llama_90b, "--gpu-memory", "40GiB")
    assert alone.exit_code == 1
    assert alone.sizes("Weights") == pytest.approx(2 * 88.6e9, rel=0.005)
    assert alone.cure == ["--tensor-parallel-size", "8"]

    shared = check(llama_90b, "--gpu-memory", "40GiB", *alone.cure)
    assert (shared.exit_code, shared.num_full_requests) == (0, 1)
    assert shared.sizes("Weights", 1) == pytest.approx(2 * 85.6e9 / 8, rel=0.005)
    assert shared.sizes("Weights", 0) - shared.sizes("Weights", 1) > 5 * GIB
    assert shared.sizes("Headroom", 0) == pytest.approx(4 * GIB, rel=0.01)
    # 20 layers of keys and values, one head of 128 a card, and 4 tiles of 1,601 rows in 201 pages.
    assert "takes 1 token and 62.81 MiB of the image cache" in shared.text


@pytest.mark.parametrize(
    ("flags", "exit_code", "cured_flags"),
    [
        (["--gpu-memory", "32GiB", "-tp", 8], 0, ["--max-model-len"]),
        (["--gpu-memory", "80GiB", "-tp", 8, "--dtype", "float32", "-dp", 2], 0, []),
        (["--gpu-memory", "40GiB", "-tp", 8, "--dtype", "float32"], 1, ["--dtype"]),
        (["--gpu-memory", "40GiB", "-tp", 8, "--no-enable-chunked-prefill"], 1, ["--max-model-len"]),
        (
            ["--gpu-memory", "40GiB", "-tp", 8, "--kv-cache-memory-bytes", "20GiB"],
            1,
            ["--kv-cache-memory-bytes"],
        ),
    ],
)
def test_the_flags_that_it_names_make_the_model_fit(check, llama_90b, flags, exit_code, cured_flags):
    report = check(llama_90b, *flags)
    assert report.exit_code == exit_code
    if cured_flags:
        assert set(cured_flags) <= set(report.cure)
        report = check(llama_90b, *flags, *report.cure)
    assert report.exit_code == 0
    assert report.num_full_requests >= 1
    assert "it fits with" not in report.text


def test_images_that_leave_no_room_are_made_smaller(check, tmp_path):
    folder = described("qwen3_vl", tmp_path, vision_config={"hidden_size": 1152})
    flags = ["--gpu-memory", "4GiB", "--mm-processor-kwargs", '{"max_pixels": 16777216}']
    report = check(folder, *flags)
    assert (report.exit_code, report.cure) == (1, ["--mm-processor-kwargs", '{"max_pixels": 2097152}'])
    cured = check(folder, *flags, *report.cure)
    assert (cured.exit_code, "takes 2048 tokens" in cured.text) == (0, True)


def test_a_model_that_no_flags_make_fit(check, refusal_of_serve, llama_90b, monkeypatch):
    for module in (footprint, sizing):
        monkeypatch.setattr(module, "usable_memory_bytes", lambda: 64 * GIB)
    (error,) = check(llama_90b).said("Error")
    assert error.endswith("more than the 64.00 GiB machine has; use more memory or a smaller model.")
    assert refusal_of_serve(llama_90b) == error


def test_kept_pages_count_against_the_hosts_memory(check):
    flags = [checkpoint("llama"), "--kv-cache-memory-bytes", "64MiB"]
    in_place = check(*flags, "--device", "cpu")
    assert "kept through a fault, and that takes no more memory" in in_place.text
    assert "No pages are kept" in check(*flags, "--no-keep-pages").text
    on_a_card = check(*flags, "--gpu-memory", "24GiB", "--kept-pages-memory-bytes", "16MiB")
    assert (
        "up to 16.00 MiB of the host's memory for each rank, which holds 25% of the cache" in on_a_card.text
    )
    (error,) = check(*flags, "--no-keep-pages", "--kept-pages-memory-bytes", "16MiB").said("Error")
    assert error.endswith("drop one of them.")


def test_its_sizes_are_a_running_engines(check):
    flags = [checkpoint("mllama"), "-tp", 2, "--speculative-model", checkpoint("mllama-draft")]
    flags += ["--kv-cache-memory-bytes", "2MiB", "--device", "cpu"]
    report = check(*flags)
    (warning,) = report.said("Warning")
    with Server(*flags) as server:
        status = server.status
        assert server.logged(warning)
    assert report.sizes("Weights") == pytest.approx(status["engines"][0]["weight_bytes"], rel=0.05)
    assert report.sizes("Cache") == pytest.approx(status["engines"][0]["cache_bytes"], rel=0.05)
    assert f"holds {status['load']['cache_tokens']} tokens of the 16384" in warning
    assert check(*flags, *report.cure).said("Warning") == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-tp", 3], "does not divide the model's 8 attention heads; choose from 1, 2, 4, 8."),
        (["--max-model-len", "32K"], "32768 is beyond the model's 16384 positions"),
        (
            ["--kv-cache-memory-bytes", "12KiB"],
            "no room for a cache; it fits with `--kv-cache-memory-bytes 6MiB`",
        ),
        (["--speculative-model", "mistral"], "has another vocabulary than the model; choose a draft with"),
    ],
)
def test_conflicts_that_stop_the_start(check, refusal_of_serve, flags, words):
    arguments = [checkpoint("llama"), *(checkpoint(each) if each == "mistral" else each for each in flags)]
    report = check(*arguments)
    (error,) = report.said("Error")
    assert report.exit_code == 1
    assert words in error
    assert ". " not in error, "one sentence"
    assert refusal_of_serve(*arguments) == error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-tp", 2, "-dp", 2], "need 4 GPUs, and this machine shows 2"),
        (["--dtype", "bfloat16"], "pass --dtype float16"),
    ],
)
def test_conflicts_with_the_cards_that_are_here(check, refusal_of_serve, monkeypatch, flags, words):
    monkeypatch.setattr(config, "find_gpus", lambda: Gpus([16 * GIB] * 2, has_bfloat16=False))
    assert words in refusal_of_serve(checkpoint("llama"), *flags)
    assert "on cuda in float16" in check(checkpoint("llama"), "-tp", 2).text


@pytest.mark.parametrize(
    ("flags", "words", "cure"),
    [
        (
            ["--max-num-batched-tokens", 2048, "--no-enable-chunked-prefill"],
            r"one step of 2048 tokens, so large images, which cost up to 2928 tokens",
            ["--enable-chunked-prefill"],
        ),
        (["--max-model-len", 2048], r"raise --max-model-len above 2928", ["--max-model-len", 2929]),
        (["--dtype", "float16"], "float16 is slow on most CPUs", ["--dtype", "auto"]),
        (["--dtype", "float32", "--gpu-memory", "24GiB"], "rules out .* CUDA graphs", ["--dtype", "auto"]),
    ],
)
def test_conflicts_that_only_warn(check, flags, words, cure):
    report = check(checkpoint("llava_next"), *flags)
    (warning,) = report.said("Warning")
    assert report.exit_code == 0
    assert re.search(words, warning)
    assert "takes 2928 tokens" in report.text
    assert check(checkpoint("llava_next"), *flags, *cure).said("Warning") == []


LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("bloom", {}, "BloomForCausalLM (model type bloom) does not"),
        ("gpt_oss", {"is_causal": False}, "has attention that is neither causal nor"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "is quantised"),
    ],
)
def test_architectures_are_refused_by_name(check, refusal_of_serve, tmp_path, name, changes, words):
    folder = described(name, tmp_path, **changes)
    assert words in refusal_of_serve(folder)
    assert check(folder) == (1, f"selfright check: {refusal_of_serve(folder)}\n")


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "gelu"},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "longrope", **LONGROPE}},
    ],
)
def test_a_llama_that_the_fused_layers_do_not_fit_gets_the_general_backbone(check, tmp_path, changes):
    report = check(described("llama", tmp_path, **changes))
    assert (report.exit_code, "by the general backbone" in report.text) == (0, True)


def test_longrope_is_served_only_while_it_leaves_cached_keys_alone(check, refusal_of_serve, tmp_path):
    folder = described("llama", tmp_path, rope_parameters={"rope_type": "longrope", **LONGROPE})
    report = check(folder)
    assert "of the full 4096 tokens" in report.text
    assert "longrope" in report.said("Warning")[0]
    assert "pass --max-model-len 4096" in refusal_of_serve(folder, "--max-model-len", 4097)


def test_the_general_backbone_refuses_ranks_by_name(refusal_of_serve):
    for model in ([checkpoint("gpt_oss")], [checkpoint("llama"), "--model-impl", "transformers"]):
        refusal = refusal_of_serve(*model, "-tp", 2)
        assert "has no --tensor-parallel-size" in refusal
        assert "--engine vllm" in refusal


def test_a_hybrids_state_is_counted_and_cannot_take_drafts(check, refusal_of_serve):
    hybrid = checkpoint("qwen3_5_text")
    # A page is 8 KiB. Each of two layers has 4 x 16 x 24 + 3 x 160 numbers, so a state takes two pages.
    report = check(hybrid, "--dtype", "float32", "--kv-cache-memory-bytes", "160KiB")
    assert "The cache holds 512 tokens, at 0.25 KiB each." in report.text
    assert "Each running request also takes 32.00 KiB" in report.text
    assert check(hybrid, "--dtype", "float32", *report.cure).num_full_requests == 1
    assert "rejected draft" in refusal_of_serve(hybrid, "--speculative-model", "[ngram]")
    assert "rejected draft" in refusal_of_serve(checkpoint("qwen3"), "--speculative-model", hybrid)


@pytest.mark.parametrize("name", ["llama", "mllama", "qwen3_5_text"])
def test_the_caches_size_can_be_given_in_tokens(check, name):
    report = check(checkpoint(name), "--kv-cache-tokens", 500)
    assert "The cache holds 512 tokens" in report.text
    assert check(checkpoint(name), "--kv-cache-tokens", 500, *report.cure).num_full_requests == 1
    assert check(checkpoint(name), "--kv-cache-tokens", 10**12).exit_code == 1


def test_a_model_that_is_not_exact_cannot_be_batch_invariant(check, refusal_of_serve, tmp_path):
    assert check(checkpoint("qwen3_5_text"), "--batch-invariant").exit_code == 0
    folder = described("llama", tmp_path, hidden_act="mish")
    assert check(folder, "--batch-invariant").exit_code == 1
    assert "torch's mish" in refusal_of_serve(folder, "--batch-invariant")


def test_an_automatic_length_is_the_models_or_the_caches(check, llama_90b):
    assert "of the full 16384 tokens" in check(checkpoint("llama"), "--max-model-len", "auto").text
    report = check(llama_90b, "--gpu-memory", "32GiB", "-tp", 8, "--max-model-len", "auto")
    held = int(re.search(r"The cache holds (\d+) tokens", report.text)[1])
    assert held < 131072
    assert f"of the full {held} tokens that fit at once: 1" in report.text
    assert (report.exit_code, "will be refused" in report.text) == (0, False)
    assert check(llama_90b, "--gpu-memory", "40GiB", "--max-model-len", -1).cure == [
        "--tensor-parallel-size",
        "8",
    ]


def test_a_language_model_alone_needs_no_memory_for_images(check, llama_90b):
    flags = [llama_90b, "--gpu-memory", "40GiB", "-tp", 8]
    whole, alone = check(*flags), check(*flags, "--language-model-only")
    assert "vision tower" not in alone.text
    assert alone.sizes("Cache: tokens") > whole.sizes("Cache: tokens") + whole.sizes("Weights: vision tower")


def test_template_variables_that_would_do_nothing(check):
    flag = "--default-chat-template-kwargs"
    (warning,) = check(checkpoint("qwen3"), flag, "enable_thinking=false,enable_thinkng=false").said(
        "Warning"
    )
    assert "'enable_thinkng', which the chat template never reads" in warning
    (error,) = check(checkpoint("qwen3"), flag, "messages=[]").said("Error")
    assert "'messages', which each request gives" in error


def test_a_template_that_would_stop_serve_is_an_error(check):
    report = check(checkpoint("llama"), "--chat-template", "{% if %}")
    assert report.exit_code == 1
    assert "not valid Jinja" in report.said("Error")[0]


@pytest.mark.parametrize("flags", [["40"], ["lots"], ["40GiB", "--device", "cpu"]])
def test_a_card_that_is_badly_described(check, flags):
    exit_code, text = check(checkpoint("llama"), "--gpu-memory", *flags)
    assert exit_code == 1
    assert text.startswith("selfright check: --gpu-memory")


class Hub(http.server.BaseHTTPRequestHandler):
    """As the real one, it lists a gated model's files to anybody, and refuses only their content."""

    def do_GET(self):
        file = {"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}
        if "/gated" not in self.path:
            self._answer(404, {}, "RepoNotFound")
        elif "/resolve/" in self.path:
            self._answer(401, {}, "GatedRepo")
        elif "/tree/" in self.path:
            self._answer(200, [file])
        else:
            self._answer(
                200, {"id": "maker/gated", "sha": "a" * 40, "siblings": [{"rfilename": "config.json"}]}
            )

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, status, document, error_code=""):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("X-Error-Code", error_code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # What HF_ENDPOINT sets, when it is read at import.
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("maker/gated", "is gated: accept its licence at https://huggingface.co/maker/gated, then run"),
        ("maker/absent", "check the name"),
        ("./no/such/folder", "There is no folder"),
        ("not a name", "neither a folder nor a hub name"),
    ],
)
def test_a_model_that_cannot_be_had(hub, refusal_of_serve, tmp_path, model, words):
    refusal = refusal_of_serve(model, "--download-dir", tmp_path)
    assert words in refusal
    assert ". " not in refusal, "one sentence"


@pytest.mark.parametrize(("extra", "name"), [({}, "llama"), ({"vision_chunk_size": 560}, "mllama")])
def test_metas_original_format_gets_its_conversion_command(check, tmp_path, extra, name):
    (tmp_path / "params.json").write_text(json.dumps({"dim": 4096, **extra}))
    exit_code, text = check(tmp_path)
    assert exit_code == 1
    assert f"convert_{name}_weights_to_hf.py --input_dir {tmp_path}" in text
    assert text.count("\n") == 1
