"""A chaos run on the card keeps every promise."""

import pytest

from support.card import EXACT_FLAGS, IS_REHEARSAL, SHARING_FLAGS, log_folder
from support.chaos import chaos, num_faults
from support.checkpoints import checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def test_every_promise_is_kept(tmp_path, record_property):
    duration_s = 20 if IS_REHEARSAL else 75  # a restart takes seconds on a card
    folder = log_folder(tmp_path) / "chaos"
    history = chaos(folder, checkpoint("idefics3"), 1, duration_s, *SHARING_FLAGS, *EXACT_FLAGS)
    assert num_faults(history) >= 2
    record_property("Faults", f"{num_faults(history):.0f} in {duration_s} s")
    record_property("Requests", str(len(history.attempts)))
