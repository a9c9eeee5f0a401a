import os

import pytest

from support.engines import IS_VLLM

# One thread, since tests run side by side and OpenMP's threads wait for each other by spinning.
# It is read when torch is imported, here and in every process that a test starts.
os.environ["OMP_NUM_THREADS"] = "1"

# Workers take files in this order, and then the rest. With short files last, they all end together.
SLOW_FOLDERS = [
    "chaos",
    "vllm",
    "scaling",
    "recovery",
    "docs",
    "serving",
    "embeddings",
    "operations",
    "engine",
    "api",
    "cli",
]


collect_ignore = [] if IS_VLLM else ["vllm"]


def pytest_collection_modifyitems(items):
    for item in items:
        if IS_VLLM and item.get_closest_marker("native"):
            item.add_marker(pytest.mark.skip(reason="it is about the native engine"))
        if IS_VLLM and item.path.parent.name == "chaos":
            item.add_marker(pytest.mark.timeout(1800))  # each of its dozens of restarts takes vLLM seconds
    places = {folder: place for place, folder in enumerate(SLOW_FOLDERS)}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))
