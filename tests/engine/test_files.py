"""What transformers loads, we find: in a folder, in the download cache, and on a hub of the tests' own."""

import hashlib
import json
import os
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from selfright.cli.launcher.loading import ModelFiles, load
from selfright.contract.errors import StartupError
from selfright.contract.launching import Prepare
from selfright.contract.settings import Settings
from selfright.engine.planning.files import fetch_weights, find_config_files
from selfright.guards.model_facts import load_tokenizer
from selfright.supervisor.hosts.ray.placement import differing_file, for_node
from selfright.supervisor.processes.held_files import HeldFiles
from support.model_files import copy_of, edit_json, other_weights, overwrite_in_place

NAME, COMMIT, TOKEN = "tests/private", "c" * 40, "hf_for_this_hub"
STALE_INDEX = json.dumps(
    {"metadata": {}, "weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
)


@pytest.fixture
def folder(tmp_path):
    return copy_of("llama", tmp_path / "model")


@pytest.fixture
def start(monkeypatch):
    """The names of the files that a launcher loads."""
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)

    def run(model, **settings):
        order = Prepare(Settings(model=str(model), device="cpu", **settings), ("guard", "engine"))
        return {file.name for file in load(order, lambda stage: None)[0].files}

    return run


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` as a private model. Gives the settings that reach it."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            route = self.path.partition("?")[0]
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.send_error(401)
                return
            if "/resolve/" in route:
                body = (folder / route.partition(f"{COMMIT}/")[2]).read_bytes()
            elif "/tree/" in route:
                body = json.dumps([entry(path) for path in folder.rglob("*") if path.is_file()]).encode()
            else:
                body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    def entry(path):
        name, oid = str(path.relative_to(folder)), hashlib.sha1(path.read_bytes()).hexdigest()
        return {"type": "file", "path": name, "size": path.stat().st_size, "oid": oid}

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield {"hf_token": TOKEN, "download_dir": str(tmp_path / "cache")}
        server.shutdown()


def test_the_hub_token_fetches_a_private_model_and_is_not_passed_on(hub, start):
    with pytest.raises(StartupError, match="private or gated") as refusal:
        start(NAME, **hub | {"hf_token": "hf_wrong"})
    assert "hf_wrong" not in str(refusal.value)
    assert {"model/model.safetensors", "draft/model.safetensors"} <= start(
        NAME, speculative_model=NAME, **hub
    )
    assert ModelFiles(Prepare(Settings(model=NAME, **hub), ("engine",))).settings.hf_token is None


def test_only_a_node_that_downloads_gets_the_hub_token(folder):
    assert for_node(Settings(model=NAME, hf_token=TOKEN)).hf_token == TOKEN
    assert for_node(Settings(model=str(folder), hf_token=TOKEN)).hf_token is None


@pytest.mark.parametrize("unneeded", ["original/params.json", "trainer_state.json"])
def test_offline_a_cache_need_not_have_what_is_never_read(
    hub, folder, tmp_path, monkeypatch, start, unneeded
):
    (folder / unneeded).parent.mkdir(exist_ok=True)
    (folder / unneeded).write_text("{}")
    online = start(NAME, **hub)
    (snapshot,) = tmp_path.glob(f"cache/*/snapshots/{COMMIT}")
    (snapshot / unneeded).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start(NAME, **hub) == online

    (snapshot / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="could not be fetched from the hub"):
        start(NAME, **hub)


def test_offline_a_cache_that_was_copied_without_the_configuration_names_the_way_out(tmp_path, monkeypatch):
    cached = tmp_path / "models--tests--private"
    (cached / "snapshots" / COMMIT).mkdir(parents=True)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="unset HF_HUB_OFFLINE"):
        find_config_files(NAME, None, str(tmp_path))


@pytest.mark.parametrize("index", [STALE_INDEX, "not JSON"])
def test_a_whole_file_wins_over_a_stale_index(hub, folder, start, index):
    (folder / "model.safetensors.index.json").write_text(index)
    assert "model/model.safetensors" in start(folder)
    assert "model/model.safetensors" in start(NAME, **hub)


def test_shards_are_fetched_and_all_are_noted(hub, folder, tmp_path, start):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, max_shard_size="100KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    shards = {f"model/{path.name}" for path in folder.glob("*.safetensors*")}
    assert len(shards) > 2
    assert shards <= start(NAME, **hub)


def test_the_configuration_may_name_the_weights(folder, start):
    (folder / "model.safetensors").rename(folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert "model/tuned.safetensors" in start(folder)


@pytest.mark.parametrize("index", ["not JSON", "{}", '{"weight_map": {"a": "../elsewhere.safetensors"}}'])
def test_a_broken_index_is_named(folder, index):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(StartupError, match="is no index of shards"):
        fetch_weights(str(folder), folder, None)


def write_tekken(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
    sizes = {
        "num_vocab_tokens": len(tokens),
        "default_vocab_size": len(tokens) + 20,
        "default_num_special_tokens": 20,
    }
    vocabulary = [
        {"rank": rank, "token_bytes": b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    config = {"pattern": r"\S+|\s+", "version": "v3", **sizes}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))


@pytest.mark.parametrize("declared", ["LlamaTokenizer", "TokenizersBackend", "MistralCommonBackend"])
def test_a_tekken_file_beside_the_tokenizer_is_no_obstacle(tmp_path, monkeypatch, start, declared):
    # mistral-common wants an older NumPy than ours, so transformers is only told that it is installed.
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    write_tekken(folder := copy_of("mistral", tmp_path / "model"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class=declared)
    assert "model/tekken.json" in start(folder)


def test_a_tekken_file_alone_is_converted(tmp_path, start):
    pytest.importorskip("mistral_common")
    write_tekken(folder := copy_of("mistral", tmp_path / "model"))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    assert "model/tekken.json" in start(folder)
    backend = load_tokenizer(folder, Settings()).backend_tokenizer
    assert backend.encode("abc", add_special_tokens=False).ids == [20 + 256, 20 + ord("c")]


def served(folder, *, with_weights=True):
    files = ModelFiles(Prepare(Settings(model=str(folder)), ("engine",)))
    if with_weights:
        files.fetch_weights()
    return files.served


def test_a_change_is_judged_by_content_and_not_by_time(folder):
    weights = folder / "model.safetensors"
    original, other, status = weights.read_bytes(), other_weights(weights), weights.stat()
    held = HeldFiles(served(folder))
    weights.write_bytes(original)
    (folder / "notes.txt").write_text("Not the model's.")
    assert held.find_change() is None

    overwrite_in_place(weights, other)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weights.stat().st_size == status.st_size
    assert held.find_change() == str(weights)
    assert held.find_change(in_weights=False) is None
    held.close()


def test_a_node_is_held_to_the_files_of_the_gateway_and_of_the_first_node(folder, tmp_path):
    elsewhere = copy_of("llama", tmp_path / "elsewhere")
    assert differing_file(served(folder), served(elsewhere)) is None

    weights = elsewhere / "model.safetensors"
    overwrite_in_place(weights, other_weights(weights))
    assert differing_file(served(folder), served(elsewhere)) == str(weights)
    assert differing_file(served(folder, with_weights=False), served(elsewhere)) is None

    (elsewhere / "generation_config.json").write_text("{}")
    assert differing_file(served(folder, with_weights=False), served(elsewhere)).endswith(
        "generation_config.json"
    )
