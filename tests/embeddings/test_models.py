"""From a model's files to its vectors, in one process: guards, scheduler, encoder and pooler."""

import json

import msgspec
import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

from selfright.cli.launcher.conflicts import find_conflicts
from selfright.cli.launcher.loading import facts_for
from selfright.contract.checks import Check
from selfright.contract.errors import Refusal, StartupError
from selfright.contract.jobs import Job
from selfright.contract.settings import Settings
from selfright.engine.embedding.encoder import Encoder
from selfright.engine.embedding.pooler import EmbeddingHead, Pooler
from selfright.engine.embedding.runner import EmbeddingRunner
from selfright.engine.families.embedding import ENCODER_TYPES
from selfright.engine.models.weights import loader_for, map_checkpoint
from selfright.engine.planning.config import EngineConfig
from selfright.engine.planning.footprint import Footprint
from selfright.engine.planning.sizing import capacity_within
from selfright.engine.recovery import RecoveryPolicy
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.sequence import Sequence
from selfright.engine.scheduling.whole_inputs import WholeInputScheduler
from selfright.gateway.apis import APIS
from selfright.guards.loading import load_guard
from support.checkpoints import TEXT_MODELS, checkpoint
from support.embedders import (
    ALL_MODES,
    TEXTS,
    assert_same_vectors,
    build_embedder,
    projections,
)
from support.model_files import edit_json

CPU = torch.device("cpu")


def config_of(folder, **settings):
    return EngineConfig.read(Settings(model=str(folder), device="cpu", **settings))


def check(config, route="embeddings", **body):
    guard = load_guard(facts_for(config), config.limits)
    task = Check(route, msgspec.json.encode(body), capacity_within(config, 2**24))
    return guard.check(task, APIS, lambda attempt: None)


def encoder_of(config):
    target = config.target
    return Encoder(map_checkpoint(target.family, target.folder), target.shape, loader_for(config, CPU))


@torch.inference_mode()
def embed(folder, texts=TEXTS, **fields):
    config = config_of(folder)
    head = EmbeddingHead.read(folder, config.target.embedding)
    runner = EmbeddingRunner(encoder_of(config), Pooler(head, CPU))
    scheduler = WholeInputScheduler(Budget(512, 8), 8)
    sequences = [Sequence(*each) for each in enumerate(check(config, input=texts, **fields).jobs)]
    for sequence in sequences:
        scheduler.add(sequence)
    assert not scheduler.update(runner.run(scheduler.schedule()))
    return [np.frombuffer(sequence.take_output().embedding, "<f4") for sequence in sequences]


@pytest.mark.parametrize("model_type", ENCODER_TYPES)
def test_every_encoder_matches_sentence_transformers_up_to_its_last_position(tmp_path, model_type):
    settings = {"is_causal": False} if model_type in TEXT_MODELS else {}
    oracle = build_embedder(tmp_path, model_type, **settings)
    oracle.max_seq_length = config_of(tmp_path).limits.max_model_len
    assert oracle.max_seq_length in (128, 130)
    texts = [*TEXTS, TEXTS[-1] * 3]
    expected = oracle.encode(texts, batch_size=1)
    assert_same_vectors(embed(tmp_path, texts, truncate_prompt_tokens=-1), expected)


def test_all_modes_of_pooling_and_dense_modules(tmp_path):
    oracle = build_embedder(tmp_path, "bert", ALL_MODES, projections)
    assert_same_vectors(embed(tmp_path), oracle.encode(TEXTS))
    shortened = oracle.encode(TEXTS, truncate_dim=10, normalize_embeddings=True)
    assert_same_vectors(embed(tmp_path, dimensions=10), shortened)


def test_files_in_the_older_form_with_lower_casing_and_no_normalising(tmp_path):
    build_embedder(tmp_path, "bert", after=list)
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 32, **switches}))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 24, "do_lower_case": true}')
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_same_vectors(embed(tmp_path, truncate_prompt_tokens=-1), expected)
    assert_same_vectors(embed(tmp_path, truncate_prompt_tokens=-1, dimensions=40), expected[:, :40])


def test_the_default_prompt_and_size(tmp_path):
    options = {"prompts": {"query": "Ask: "}, "default_prompt_name": "query", "truncate_dim": 8}
    oracle = build_embedder(tmp_path, "bert", after=list, options=options)
    assert_same_vectors(embed(tmp_path), oracle.encode(TEXTS))


def test_an_encoder_without_modules_gets_the_normalised_mean(tmp_path):
    oracle = build_embedder(tmp_path, "roberta")
    (tmp_path / "modules.json").unlink()
    assert_same_vectors(embed(tmp_path), oracle.encode(TEXTS))


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "os.system"}, "os.system"),
        ("2_Dense/config.json", {"out_features": 7}, "does not hold the weights"),
        ("4_Normalize/config.json", {"module_input_name": "token_embeddings"}, "token_embeddings"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("config.json", {"model_type": "convbert"}, "--engine vllm"),
    ],
)
def test_what_cannot_be_applied_stops_the_start(tmp_path, file, changes, named):
    build_embedder(tmp_path, "bert", ALL_MODES, projections)
    edit_json(tmp_path / file, **changes)
    with pytest.raises(StartupError, match=named):
        embed(tmp_path)


@pytest.mark.parametrize("kind", ["sentence_transformers.models.LSTM", "my_code.Normalize"])
def test_an_unknown_module_stops_the_start(tmp_path, kind):
    build_embedder(tmp_path, "bert")
    modules = json.loads((tmp_path / "modules.json").read_text())
    modules[-1]["type"] = kind
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match=f"Module 2 .*{kind}"):
        config_of(tmp_path)


def test_the_plan_counts_the_weights_and_refuses_flags_that_cannot_apply(tmp_path):
    build_embedder(tmp_path, "bert")
    config = config_of(tmp_path)
    (rank,) = Footprint.of(config).ranks
    assert (rank.weights, rank.cache) == (encoder_of(config).num_bytes, 0)
    assert not find_conflicts(facts_for(config), config)
    config = config.changed(tensor_parallel_size=2, speculative_model="[ngram]")
    messages = " ".join(conflict.message for conflict in find_conflicts(facts_for(config), config))
    assert "--data-parallel-size" in messages
    assert "drop --speculative-model" in messages


def test_a_route_that_the_model_cannot_serve_says_so():
    with pytest.raises(Refusal, match=r"generates text.*--runner pooling"):
        check(config_of(checkpoint("llama")), input="boat")
    with pytest.raises(Refusal, match=r"is an embedding model.*/v1/embeddings"):
        check(config_of(checkpoint("llama"), runner="pooling"), "completions", prompt="boat")


def test_an_input_that_never_fits_in_memory_is_blamed_and_the_others_finish():
    scheduler = WholeInputScheduler(Budget(512, 8), 8)
    recovery = RecoveryPolicy(scheduler)
    sequences = [Sequence(n, Job(prompt_ids=[5] * 20, seed=0, max_tokens=0)) for n in range(6)]
    for sequence in sequences:
        scheduler.add(sequence)
    finished, blamed = [], []
    for _ in range(30):
        step = scheduler.schedule()
        if sequences[2] in step.sequences:
            ended = recovery.after_out_of_memory(step, "full").culprits
            blamed += ended
        else:
            recovery.after_step(step, {})
            ended = step.sequences
            finished += ended
        for sequence in ended:
            scheduler.remove(sequence)
    assert (blamed, len(finished), scheduler.is_idle) == ([sequences[2]], 5, True)
