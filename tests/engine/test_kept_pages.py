"""Engines that are killed at random lines, one after another, over a model that checks every key it reads."""

import itertools
import os
import random
import signal
import sys
import threading
import traceback
import zlib
from collections import Counter

import msgspec
import pytest
import torch

from selfright.contract.files import memory_file
from selfright.contract.jobs import Job
from selfright.contract.model import Capacity
from selfright.engine.device.memory import mappable_memory
from selfright.engine.kept.keeper import Keeper
from selfright.engine.kept.memory import KeptMemory
from selfright.engine.kernels.kv_pool import FIRST_JOB_PAGE, CacheSpec, KVPool
from selfright.engine.sampling.outcomes import Sampled
from selfright.engine.scheduling.base import Budget
from selfright.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from selfright.engine.scheduling.sequence import Sequence
from selfright.engine.scheduling.step import ChunkResult, Result

PAGE, NUM_PAGES = 8, 14
PAGE_BYTES = PAGE * 2 * 4
NUM_ENGINES = int(os.environ.get("KEPT_PAGES_ENGINES", 50))
# Engines are killed in these functions or below them, after at most so many lines.
PLACES = {"compute": 400, "commit": 300, "allocate": 60, "inherit": 60, "check": 100}


def key_of(token_ids):
    return 1 + zlib.crc32(bytes(token_ids)) % 2**20


def reply_to(job):
    token_ids = list(job.prompt_ids)
    while len(token_ids) < job.max_length:
        token_ids.append(key_of(token_ids) % 3)
    return token_ids[len(job.prompt_ids) :]


class Engine:
    def __init__(self, path, copy_bytes=None, caches_prefixes=True, is_head_major=False):
        specs, cpu = [CacheSpec(2, 2, 1, 1.0)], torch.device("cpu")
        layout = {"is_head_major": is_head_major, "allocate": mappable_memory}
        self.pool = KVPool(specs, FIRST_JOB_PAGE + NUM_PAGES, PAGE, torch.float32, cpu, **layout)
        self.keeper = Keeper(KeptMemory(path, [[self.pool]], copy_bytes), 0)
        config = SchedulerConfig(3, caches_prefixes=caches_prefixes)
        self.scheduler = Scheduler(
            Capacity(PAGE, NUM_PAGES), FIRST_JOB_PAGE, Budget(16, 3), config, self.keeper
        )

    def serve(self, jobs, report):
        self.scheduler.inherit_pages(lambda: None)
        for job_id, job in jobs.items():
            self.scheduler.add(Sequence(job_id, job, request_id=str(job_id)))
        while not self.scheduler.is_idle:
            step = self.scheduler.schedule()
            self.pool.clear(step.fresh_pages)
            self.scheduler.update(Result(step, [self.compute(chunk) for chunk in step.chunks]))
            tally = self.scheduler.take_tally()
            report("counts", {"adopted": tally.adopted_pages, "damaged": tally.damaged_pages})
            for sequence in step.sequences:
                report("tokens", sequence.id, sequence.take_output().token_ids)
                if sequence.finish_reason:
                    self.scheduler.remove(sequence)

    def compute(self, chunk):
        sequence, start, stop = chunk
        keys, values = self.pool.keys[0].numpy(), self.pool.values[0].numpy()
        wanted = [key_of(sequence.token_ids[: position + 1]) for position in range(stop)]
        for position in range(start, stop):
            keys[sequence.pages[position // PAGE], position % PAGE] = wanted[position]
            values[sequence.pages[position // PAGE], position % PAGE] = wanted[position]
        wanted += [0] * (-stop % PAGE)
        for block in (keys, values):
            found = block[sequence.pages[: len(wanted) // PAGE]].reshape(-1, 2)
            assert found.T.tolist() == [wanted, wanted], "a sequence would read keys that are not its own"
        return ChunkResult(tokens=[Sampled(wanted[stop - 1] % 3, None)] * chunk.needs_token)


def kill_in(function, num_lines):
    lines = itertools.count()

    def count(frame, event, argument):
        if event == "line" and next(lines) >= num_lines:
            os.kill(os.getpid(), signal.SIGKILL)
        return count

    def on_call(frame, event, argument):
        is_inside = frame.f_code.co_name == function or (frame.f_back and frame.f_back.f_trace)
        return count if is_inside and frame.f_code.co_name != "<listcomp>" else None

    sys.settrace(on_call)
    if function in ("commit", "check"):  # their work goes on in threads
        threading.settrace(lambda frame, *_: count if "/kept/" in frame.f_code.co_filename else None)


def run_engine(jobs, death=None, **options):
    """Adds its tokens to the jobs, and returns its counts."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            engine = Engine(**options)
            if death:
                kill_in(*death)
            engine.serve(jobs, lambda *news: os.write(writing, msgspec.json.encode(news) + b"\n"))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        news = [msgspec.json.decode(line) for line in pipe]
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert exit_code in (0, -signal.SIGKILL)
    counts = Counter({death[0]: 1} if exit_code else {})
    for kind, *rest in news:
        if kind == "counts":
            counts.update(rest[0])
        else:
            jobs[rest[0]].output_ids += rest[1]
    return counts


@pytest.fixture
def path():
    descriptor = memory_file("kept pages")
    yield f"/proc/{os.getpid()}/fd/{descriptor}"
    os.close(descriptor)


def write_wildly(path, chance):
    """Anywhere in what is used of the index and the pages: noise, or other bytes of the file."""
    with open(path, "r+b") as file:
        data = file.read()
        used = [at for at, byte in enumerate(data) if byte]
        for _ in range(3 if used else 0):
            source, target, size = (
                chance.choice(used) & ~7,
                chance.choice(used) & ~7,
                chance.choice([1, 8, 72]),
            )
            file.seek(target)
            file.write(chance.choice([chance.randbytes(size), data[source : source + size]]))


@pytest.mark.parametrize(
    ("copy_bytes", "caches_prefixes"),
    [(None, True), (None, False), (20 * PAGE_BYTES, True)],
    ids=["in place", "no prefix cache", "a copy of some"],
)
def test_no_death_and_no_wild_write_gives_a_wrong_key(path, copy_bytes, caches_prefixes):
    chance, numbers, jobs, counts = random.Random(0), itertools.count(), {}, Counter()
    for _ in range(NUM_ENGINES):
        while len(jobs) < 6:
            prompt_ids = [chance.randrange(2)] * chance.choice([0, 20]) + chance.choices(range(3), k=12)
            jobs[next(numbers)] = Job(prompt_ids=prompt_ids, seed=0, max_tokens=chance.randint(1, 30))
        place = chance.choice(list(PLACES))
        death = place, chance.randrange(PLACES[place])
        counts += run_engine(jobs, death, path=path, copy_bytes=copy_bytes, caches_prefixes=caches_prefixes)
        if chance.random() < 0.5:
            write_wildly(path, chance)
        for job_id, job in list(jobs.items()):
            assert job.output_ids == reply_to(job)[: len(job.output_ids)]
            if len(job.output_ids) == job.max_tokens:
                counts["finished"] += 1
                del jobs[job_id]
    assert all(counts[each] for each in (*PLACES, "finished", "adopted", "damaged")), counts


def test_pages_in_another_layout_are_not_adopted(path):
    def ask(**options):
        return run_engine({0: Job(prompt_ids=[1] * 20, seed=0, max_tokens=1)}, path=path, **options)

    ask()
    assert +ask() == {"adopted": 2}
    assert +ask(is_head_major=True) == {"damaged": 2}


def test_without_a_prefix_cache_a_finished_job_leaves_nothing(path):
    for _ in range(2):
        jobs = {0: Job(prompt_ids=[1] * 20, seed=0, max_tokens=1)}
        assert not run_engine(jobs, path=path, caches_prefixes=False)["adopted"]
