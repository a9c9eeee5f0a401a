"""Starts an engine in the test's own process."""

import contextlib
import socket
import threading

from selfright.cli.launcher.loading import facts_for
from selfright.contract.frames import Channel
from selfright.contract.messages import FromEngine, Start, TakeOver
from selfright.engine import main
from selfright.guards.loading import load_guard
from support.server import PATIENCE_S


@contextlib.contextmanager
def engine_of(config, baseline=None):
    """Gives the channel to it."""
    codec = load_guard(facts_for(config), config.limits).codec
    template = main.EngineTemplate(config, codec.vocabulary, codec.tokenizer)
    ours, theirs = socket.socketpair()
    engine = threading.Thread(target=template.run, args=[theirs], daemon=True)
    engine.start()
    with theirs:
        with ours:
            channel = Channel(ours, FromEngine)
            channel.send(Start(0, 0, None, baseline))
            channel.send(TakeOver())
            yield channel
        engine.join(PATIENCE_S)


def first_message(config, baseline=None):
    with engine_of(config, baseline) as channel:
        return channel.receive()
