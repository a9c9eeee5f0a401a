"""Sends what a request's choices share, such as the prompt and the biases, once and not once for each."""

from collections.abc import Iterable
from typing import Any, TypeVar, get_args

import msgspec
from msgspec.structs import replace

from .checks import Checked
from .images import ImageSpan
from .jobs import Job, Sampling
from .messages import Submit
from .structure import Grammar

# A job's large fields, in two groups: a request may have many prompts, but has one set of options.
_Prompt = tuple[list[int], tuple[ImageSpan, ...]]
_Options = tuple[Sampling, tuple[int, ...], Grammar | None, str]
_Group = TypeVar("_Group", _Prompt, _Options)


class JobSet(msgspec.Struct, frozen=True):
    """Jobs that shared an object before they were packed share one again once they are unpacked."""

    prompts: list[_Prompt] = []
    options: list[_Options] = []
    jobs: list[tuple[Job, int, int]] = []  # each without those fields, and with its index in either list

    @classmethod
    def pack(cls, jobs: Iterable[Job]) -> "JobSet":
        packed = cls()
        indices: dict[tuple[int, ...], int] = {}

        def index_in(groups: list[_Group], group: _Group) -> int:
            # By identity, since comparing the values would cost as much as sending them.
            index = indices.setdefault(tuple(map(id, group)), len(groups))
            if index == len(groups):
                groups.append(group)
            return index

        for job in jobs:
            prompt = index_in(packed.prompts, (job.prompt_ids, job.image_spans))
            options = index_in(
                packed.options, (job.sampling, job.stop_token_ids, job.grammar, job.cache_salt)
            )
            packed.jobs.append((_fill(job, ([], ()), (Sampling(), (), None, "")), prompt, options))
        return packed

    def unpack(self) -> list[Job]:
        return [_fill(job, self.prompts[prompt], self.options[options]) for job, prompt, options in self.jobs]


class Packed(msgspec.Struct, frozen=True, tag=True):
    """A message as it travels, with its jobs taken out and packed."""

    message: Checked | Submit
    jobs: JobSet
    job_ids: list[int] = []


def wire_type(messages: Any) -> Any:
    """What to decode, to receive this union of messages."""
    return messages | Packed if {Checked, Submit} & set(get_args(messages)) else messages


def pack(message: object) -> object:
    match message:
        case Checked(jobs):
            return Packed(replace(message, jobs=[]), JobSet.pack(jobs))
        case Submit(jobs_by_id):
            return Packed(replace(message, jobs={}), JobSet.pack(jobs_by_id.values()), list(jobs_by_id))
    return message


def unpack(message: object) -> Any:
    match message:
        case Packed(Checked() as checked, jobs):
            return replace(checked, jobs=jobs.unpack())
        case Packed(Submit() as submit, jobs, job_ids):
            return replace(submit, jobs=dict(zip(job_ids, jobs.unpack(), strict=True)))
    return message


def _fill(job: Job, prompt: _Prompt, options: _Options) -> Job:
    (prompt_ids, image_spans), (sampling, stop_token_ids, grammar, cache_salt) = prompt, options
    return replace(
        job,
        prompt_ids=prompt_ids,
        image_spans=image_spans,
        sampling=sampling,
        stop_token_ids=stop_token_ids,
        grammar=grammar,
        cache_salt=cache_salt,
    )
