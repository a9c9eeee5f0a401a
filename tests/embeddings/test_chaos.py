"""`selfright chaos` with an embedding model."""

from selfright.chaos.checkers import analyze
from support.chaos import chaos, num_faults
from support.embedders import build_embedder


def test_every_promise_holds_and_a_swapped_vector_would_be_found(tmp_path):
    build_embedder(tmp_path / "model", "bert")
    history = chaos(tmp_path, tmp_path / "model", 1, 10, "--hang-timeout", 0.5)
    assert num_faults(history) > 0
    batch = next(each for each in history.attempts if each.purpose == "load" and len(each.choices) > 1)
    batch.choices[0], batch.choices[1] = batch.choices[1], batch.choices[0]
    assert "gave input 0 the vector" in analyze(history).findings["answers equal the undisturbed"][0]
