"""Real schemas from JSONSchemaBench's MaskBench. `pytest -s` prints the figures."""

import collections
import json
from pathlib import Path

import pytest

from selfright.contract.errors import Refusal
from support.structure import rig

CORPUS = Path(__file__).parents[3] / "shared/data/schemas.jsonl"


def ends_with_stop(structure, text):
    try:
        return rig().allows(structure, text) and bool(rig().verified(structure, text))
    except Refusal:
        return False


@pytest.mark.skipif(not CORPUS.exists(), reason="the sample of MaskBench is not part of the repository")
def test_real_schemas_are_served_and_no_invalid_instance_gets_through():
    entries = [json.loads(line) for line in CORPUS.read_text().splitlines()]
    counts = collections.Counter()
    for entry in entries:
        try:
            structure = rig().plan(None, guided_json=entry["schema"])
        except Refusal:
            continue
        counts["served"] += 1
        for case in entry["tests"]:
            is_through = ends_with_stop(structure, json.dumps(case["data"], ensure_ascii=False))
            counts["valid" if case["valid"] else "invalid", "through" if is_through else "stopped"] += 1
    print(len(entries), "schemas:", dict(counts))
    assert counts["served"] >= 0.97 * len(entries)
    assert counts["invalid", "through"] == 0
    assert counts["valid", "stopped"] <= 0.03 * counts["valid", "through"]
