"""Times a model of a real size, on a card that is otherwise idle. The times are reported, never judged."""

import itertools
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from support.card import DEVICE_FLAGS, IS_REHEARSAL, has_fast_path, serving
from support.large_checkpoints import LLAMA_1B, LLAMA_8B, SMALL, build

pytestmark = pytest.mark.gpu

GIB = 2**30
UTILIZATION = 0.8
PROMPT_LENGTH = 128
NUM_STEPS = 64 if IS_REHEARSAL else 256
ROWS = (1, 8) if IS_REHEARSAL else (1, 32, 256)
PROMPTS_A_REQUEST = 8


def seconds_of(work):
    began_at = time.perf_counter()
    work()
    return time.perf_counter() - began_at


def copy_bytes_a_second(device):
    """Read and written together, in the quickest of ten copies."""
    source = torch.ones(2**26 if IS_REHEARSAL else 2 * GIB, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)

    def copy():
        target.copy_(source)
        torch.get_device_module(device).synchronize()

    return 2 * source.nbytes / min(seconds_of(copy) for _ in range(10))


@pytest.fixture(scope="module")
def setup(cuda, tmp_path_factory):
    shape, free_bytes = SMALL, None
    if not IS_REHEARSAL:
        # The 8B model's weights and the cache of 256 streams take 28 GiB.
        shape = LLAMA_8B if torch.cuda.mem_get_info()[1] >= 39 * GIB else LLAMA_1B
    model, bandwidth = (
        build(shape, tmp_path_factory.mktemp("speed") / "model", cuda),
        copy_bytes_a_second(cuda),
    )
    flags = [*DEVICE_FLAGS, "--max-model-len", 8192, "--no-enable-prefix-caching", "--enable-fault-injection"]
    if not IS_REHEARSAL:
        torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info()[0]
        flags += ["--gpu-memory-utilization", UTILIZATION]
        flags += [] if torch.cuda.is_bf16_supported(including_emulation=False) else ["--dtype", "float16"]
    began_at = time.perf_counter()
    # A cold start, with a user's number of threads.
    with serving(
        model, *flags, is_cold=True, env={"OMP_NUM_THREADS": "1" if IS_REHEARSAL else "8"}
    ) as server:
        start_s = time.perf_counter() - began_at
        yield SimpleNamespace(
            server=server, shape=shape, bandwidth=bandwidth, free_bytes=free_bytes, start_s=start_s
        )
        print("The server's log:\n", *server.lines[:100])
    shutil.rmtree(model)


def prompts(count, length):
    chance = random.Random(0)
    return [chance.choices(range(256), k=length) for _ in range(count)]


def generate(server, all_prompts, max_tokens):
    bodies = [
        {"prompt": all_prompts[at : at + PROMPTS_A_REQUEST], "max_tokens": max_tokens, "ignore_eos": True}
        for at in range(0, len(all_prompts), PROMPTS_A_REQUEST)
    ]
    with ThreadPoolExecutor(len(bodies)) as pool:
        num_tokens = sum(reply["usage"]["completion_tokens"] for reply in pool.map(server.answer, bodies))
    assert num_tokens == len(all_prompts) * max_tokens


def test_start(setup, record_property):
    generate(setup.server, prompts(1, PROMPT_LENGTH), 4)
    record_property("Model", f"random weights in the shape of {setup.shape.name}")
    record_property("Engine", device := setup.server.status["engines"][0]["device"])
    record_property("Memory bandwidth, by a copy", f"{setup.bandwidth / 1e9:.0f} GB/s")
    record_property("First start", f"{setup.start_s:.1f} s")
    assert device.endswith("CUDA graphs") == has_fast_path(), device


@pytest.mark.parametrize("num_rows", ROWS)
def test_decode_step(setup, num_rows, record_property):
    """Two replies that differ by NUM_STEPS tokens, as a client sees them. A first run warms the server up."""
    batch = prompts(num_rows, PROMPT_LENGTH)
    _, short_s, long_s = (
        seconds_of(lambda count=count: generate(setup.server, batch, count))
        for count in (8, 8, 8 + NUM_STEPS)
    )
    step_s = (long_s - short_s) / NUM_STEPS
    limit_s = setup.shape.step_bytes(num_rows * (PROMPT_LENGTH + 8 + NUM_STEPS // 2)) / setup.bandwidth
    record_property(
        f"Decode step, batch of {num_rows}",
        f"{1e3 * step_s:.2f} ms; the bandwidth allows {1e3 * limit_s:.2f} ms ({step_s / limit_s:.2f} times)",
    )


def test_prefill(setup, record_property):
    seconds = min(seconds_of(lambda: generate(setup.server, prompts(1, 2048), 1)) for _ in range(3))
    record_property("First token after 2,048", f"{1e3 * seconds:.0f} ms")


@pytest.mark.usefixtures("real_card")
def test_the_server_keeps_to_its_share_of_the_card(setup):
    body = {"prompt": prompts(1, 8000)[0], "n": 8, "max_tokens": 8, "logprobs": 1, "repetition_penalty": 1.1}
    setup.server.answer(body)
    free_bytes, card_bytes = torch.cuda.mem_get_info()
    assert UTILIZATION - 0.1 < (setup.free_bytes - free_bytes) / card_bytes <= UTILIZATION


def test_restart(setup, record_property):
    server, times, num_tokens = setup.server, [], 0
    body = {"prompt": prompts(1, 2048)[0], "max_tokens": 600, "ignore_eos": True, "return_token_ids": True}
    for event in server.stream(body):
        times.append(time.perf_counter())
        num_tokens += sum(len(choice.get("token_ids", ())) for choice in event["choices"])
        if len(times) == 2:
            server.inject("illegal_address")
    assert (num_tokens, server.restarts) == (600, 1)
    pause_s = max(later - earlier for earlier, later in itertools.pairwise(times))
    record_property("Pause after an illegal address, with 2,048 tokens to replay", f"{pause_s:.1f} s")
