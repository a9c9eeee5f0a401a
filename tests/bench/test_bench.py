import importlib
import importlib.util
import sys
from pathlib import Path

import pytest


def load(module):
    """bench/ is not installed, and putting the repository's root on sys.path would expose every folder."""
    package = "selfright_bench"
    if package not in sys.modules:
        spec = importlib.util.spec_from_file_location(
            package, Path(__file__).parents[2] / "bench/__init__.py"
        )
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
    return importlib.import_module(f"{package}.{module}")


figures = load("figures")
Prompts = load("prompts").Prompts


def test_a_loads_figures():
    replies = [
        figures.Reply(10, [11, 11.5, 12], 12, num_prompt_tokens=90, num_output_tokens=6),
        figures.Reply(10, [13, 15], 15, num_prompt_tokens=110, num_output_tokens=4),
    ]
    assert figures.load_figures(replies) == {
        "output tokens/s": 2,
        "first token (ms)": 2000,
        "inter-token p99 (ms)": 2000,
        "tokens in": 100,
        "tokens out": 5,
    }
    assert figures.percentile(range(200, 0, -1), 99) == 198


def test_the_pause_is_the_longest_silence_after_the_kill():
    reply = figures.Reply(0, [1, 9, 10, 10.5, 13.5, 14])
    assert figures.pause_s(reply, killed_s=10.25) == 3
    with pytest.raises(figures.BenchError):
        figures.pause_s(reply, killed_s=15)


def test_ratios_take_medians_and_each_peers_best_variant():
    def row(group, rates, error=None):
        return figures.Row(group, rounds=[{figures.RATE: rate} for rate in rates], error=error)

    rows = [row("we", [60, 1, 70]), row("peer", [10, 900, 10]), row("peer", [30]), row("peer", [99], "died")]
    ratios = [figures.Ratio(figures.RATE, "we", other) for other in ("peer", "absent")]
    outcome = figures.Outcome("name", "about", figures.RATE, ratios, rows)
    assert outcome.ratio_values() == {"output tokens/s, we / peer": 2}


def test_prompts_never_repeat_but_every_server_gets_the_same():
    def draw(seed):
        prompts = Prompts(seed)
        openings = [tuple(prompts.story_request(100).split()[:4]) for _ in range(10_000)]
        return openings + [prompts.picture(32, 32)["image_url"]["url"] for _ in range(20)]

    drawn = draw("one")
    assert len(set(drawn)) == len(drawn)
    assert drawn == draw("one") != draw("two")
