"""Users who each send a request as soon as their last one has ended."""

import shutil
from collections.abc import Callable, Sequence
from functools import partial

from ..client import Body, chat, run_users
from ..contenders import for_images, for_text, selfright, single_tile_model
from ..figures import FIRST_TOKEN, MEMORY, RATE, Figures, Ratio, Reply, duration_s, load_figures
from ..options import LLAMA_CPP, SELFRIGHT, TRANSFORMERS, URL, VLLM, Options
from ..prompts import Prompts
from ..servers import Server
from .base import Measure, Scenario, Trial, if_selfright

_DURATION = "duration (s)"
_AGAINST_PEERS = [Ratio(RATE, SELFRIGHT, peer) for peer in (LLAMA_CPP, TRANSFORMERS, VLLM, URL)]
_BASE, _LONGER, _WIDER = "base", "10x prompt", "10x users"
_WAYS_TO_STORE = {
    "not stored": {"store": False},
    "stored": {"store": True},
    "background": {"background": True},
}


def load(
    options: Options,
    num_users: int,
    make_body: Callable[[Options, Prompts], Body],
    more_figures: Callable[[list[Body], list[Reply]], Figures] | None = None,
) -> Measure:
    num_users = min(num_users, options.max_users)

    async def measure(server: Server, prompts: Prompts) -> Figures:
        bodies = [make_body(options, prompts) for _ in range(num_users * options.requests_per_user)]
        replies = await run_users(server, bodies, num_users)
        memory = {MEMORY: server.memory_mb(), "start (s)": server.start_s} if server.process else {}
        return load_figures(replies) | memory | (more_figures(bodies, replies) if more_figures else {})

    return measure


def story(options: Options, prompts: Prompts, num_tokens: int = 100) -> Body:
    return chat(prompts.story_request(num_tokens), options.output_tokens, options.temperature)


def _text(num_users: int, options: Options) -> Sequence[Trial]:
    contenders = for_text(options, num_users, 192 + options.output_tokens)
    return [Trial(*contender, load(options, num_users, story)) for contender in contenders]


def _picture(options: Options, prompts: Prompts) -> Body:
    content = [prompts.picture(512, 512), {"type": "text", "text": "Describe this picture at length."}]
    return chat(content, options.output_tokens, options.temperature)


def _images(options: Options) -> Sequence[Trial]:
    contenders = for_images(options, 8, single_tile_model(options))
    return [Trial(*contender, load(options, 8, _picture)) for contender in contenders]


def _guided_story(options: Options, prompts: Prompts) -> Body:
    schema = {"name": "records", "schema": prompts.schema(options.output_tokens)}
    # The schema itself keeps the reply going, and servers disagree on ignore_eos under a grammar.
    guide = {"response_format": {"type": "json_schema", "json_schema": schema}, "ignore_eos": False}
    return story(options, prompts) | guide


def _schemas(options: Options) -> Sequence[Trial]:
    launch = selfright(options, options.model)
    return if_selfright(
        options,
        Trial("guided", "", launch, load(options, 16, _guided_story)),
        Trial("unguided", "", launch, load(options, 16, story)),
    )


def _copying(options: Options, prompts: Prompts) -> Body:
    # A small model follows a copy that has begun more reliably than an instruction to make one.
    passage = prompts.passage(options.output_tokens + 40)
    prompt = f"Original:\n{passage}\n\nExact copy:\n{' '.join(passage.split()[:13])}"
    return {"prompt": prompt, "max_tokens": options.output_tokens, "temperature": options.temperature}


def _copied(bodies: list[Body], replies: list[Reply]) -> Figures:
    """Shows whether the model really did the task."""
    num_copies = sum(any(reply.text in body["prompt"] for body in bodies) for reply in replies)
    return {"exact copies (%)": 100 * num_copies / len(replies)}


def _speculation(options: Options) -> Sequence[Trial]:
    flags = ("--speculative-model", "[ngram]", "--num-speculative-tokens", "5")
    measure = load(options, 1, _copying, _copied)
    return if_selfright(
        options,
        Trial("n-gram", "", selfright(options, options.model, *flags), measure),
        Trial("no speculation", "", selfright(options, options.model), measure),
    )


def _backbones(options: Options) -> Sequence[Trial]:
    general = selfright(options, options.model, "--model-impl", "transformers")
    return if_selfright(
        options,
        Trial("general", "", general, load(options, 16, story)),
        Trial("fused", "", selfright(options, options.model), load(options, 16, story)),
    )


def _response(fields: dict[str, bool], options: Options, prompts: Prompts) -> Body:
    limits = {"max_output_tokens": options.output_tokens, "temperature": options.temperature}
    return {"input": prompts.story_request(100), **limits, **fields}


def _storing(options: Options) -> Sequence[Trial]:
    if SELFRIGHT not in options.servers:
        return ()
    folder = options.out.resolve() / "state"
    shutil.rmtree(folder, ignore_errors=True)  # the last run's may be another model's
    launch = selfright(options, options.model, "--state-dir", str(folder))
    return [
        Trial(group, "", launch, load(options, 16, partial(_response, fields)))
        for group, fields in _WAYS_TO_STORE.items()
    ]


def _scaling(options: Options) -> Sequence[Trial]:
    def trial(group: str, num_users: int, num_tokens: int) -> Trial:
        make_body = partial(story, num_tokens=num_tokens)
        measure = load(options, num_users, make_body, lambda _, replies: {_DURATION: duration_s(replies)})
        # A server of its own, since memory that one load has touched stays counted.
        return Trial(group, "", selfright(options, options.model), measure)

    return if_selfright(options, trial(_BASE, 4, 100), trial(_LONGER, 4, 1000), trial(_WIDER, 40, 100))


SCENARIOS = (
    Scenario("text-16", "16 users, about 100 tokens in.", RATE, partial(_text, 16), _AGAINST_PEERS),
    Scenario("text-1", "1 user, about 100 tokens in.", RATE, partial(_text, 1), _AGAINST_PEERS),
    Scenario("images", "8 users, a new single-tile image in each request.", RATE, _images, _AGAINST_PEERS),
    Scenario(
        "schemas",
        "16 users, a new JSON schema in each request, against none.",
        RATE,
        _schemas,
        [Ratio(RATE, "guided", "unguided")],
    ),
    Scenario(
        "speculation",
        "1 user, a reply that copies from its prompt, with n-gram speculation and without.",
        RATE,
        _speculation,
        [Ratio(RATE, "n-gram", "no speculation")],
    ),
    Scenario(
        "backbones",
        "16 users, with transformers' modules on the general backbone, against the fused decoder.",
        RATE,
        _backbones,
        [Ratio(RATE, "general", "fused")],
    ),
    Scenario(
        "storing",
        "16 users of the Responses API, stored on disk at the end or event by event, against not stored.",
        RATE,
        _storing,
        [Ratio(RATE, group, "not stored") for group in ("stored", "background")],
    ),
    Scenario(
        "scaling",
        "4 users with 100 tokens in, against ten times the prompt and ten times the users.",
        _DURATION,
        _scaling,
        [Ratio(name, load, _BASE) for load in (_LONGER, _WIDER) for name in (_DURATION, FIRST_TOKEN, MEMORY)],
    ),
)
