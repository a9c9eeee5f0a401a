"""What a replica asks of a Ray cluster, and which nodes it would rather stay off. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from ....contract.errors import StartupError
from ....contract.files import ServedFile
from ....contract.settings import Settings
from .messages import Node, Resources


def with_device(settings: Settings, nodes: list[Node]) -> Settings:
    """auto means the cluster's GPUs, whether or not the gateway's machine has any."""
    if settings.device != "auto":
        return settings
    has_gpus = any(node.resources.get("GPU") for node in nodes)
    return msgspec.structs.replace(settings, device="cuda" if has_gpus else "cpu")


def for_node(settings: Settings) -> Settings:
    """A node runs one replica in the resources that Ray gave it, and gets none of the gateway's secrets."""
    downloads = any(
        not Path(name).expanduser().is_dir()
        for name in (settings.model, settings.draft_model, *settings.lora_modules.values())
        if name
    )
    return msgspec.structs.replace(
        settings,
        model=_absolute(settings.model),
        lora_modules={name: _absolute(path) for name, path in settings.lora_modules.items()},
        speculative_model=settings.speculative_model and _absolute(settings.speculative_model),
        download_dir=settings.download_dir and _absolute(settings.download_dir),
        data_parallel_size=1,
        distributed_executor_backend="mp",
        api_key=(),
        hf_token=settings.hf_token if downloads else None,
        ssl_certfile=None,
        ssl_keyfile=None,
        chat_template=None,
        incident_dir=None,
        state_dir=None,
    )


def differing_file(known: Collection[ServedFile], loaded: Collection[ServedFile]) -> str | None:
    """The path of a file that a node has loaded and that the server does not serve.

    The gateway reads no weights, so `known` has none until the first node has loaded them.
    """
    digests = {file.name: file.digest for file in known}
    has_weights = any(file.is_weights for file in known)
    for file in loaded:
        if digests.get(file.name) != file.digest and (
            file.name in digests or (file.is_weights and has_weights)
        ):
            return file.path
    return None


def _absolute(name: str) -> str:
    """A node has another working directory, so a folder goes by its full path."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


def bundle_for(settings: Settings, threads_per_rank: int) -> Resources:
    num_ranks = settings.num_ranks
    return {"CPU": num_ranks * threads_per_rank} | ({"GPU": num_ranks} if settings.device == "cuda" else {})


def describe(bundle: Resources) -> str:
    return " and ".join(f"{count:g} {name}{'s' * (count != 1)}" for name, count in bundle.items())


def check_room(nodes: list[Node], bundle: Resources, num_replicas: int) -> None:
    """Refuses at once what would not fit even an idle cluster."""
    room = sum(_room(node, bundle) for node in nodes)
    if room < num_replicas:
        raise StartupError(
            f"Each replica needs {describe(bundle)} on one node, and the Ray cluster has room for {room} of "
            f"the {num_replicas} asked for; add nodes, or lower --tensor-parallel-size or "
            "--data-parallel-size."
        )


def exclusions(
    nodes: list[Node], bundle: Resources, taken: Iterable[str], lost: str | None
) -> list[list[str]]:
    """Sets of nodes to stay off, the strictest first. `taken` has a node's id once for each replica on it.

    Ray spreads only the bundles of one group, and for a while it still believes in a node that was `lost`.
    """
    counts = Counter(taken)
    usable = {node.id for node in nodes if _room(node, bundle)}
    levels = sorted({counts[node_id] for node_id in usable if node_id != lost})
    excluded = [sorted(each for each in usable if counts[each] > level or each == lost) for level in levels]
    return [node_ids for node_ids in excluded if node_ids]


def _room(node: Node, bundle: Resources) -> int:
    return int(min(node.resources.get(name, 0) // count for name, count in bundle.items()))
