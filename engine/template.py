"""What the launcher prepares once. Every engine is a fork that runs it."""

import socket
import traceback
from abc import ABC, abstractmethod

import torch

from ..contract.errors import StartupError
from ..contract.faults import Fault, FaultKind
from ..contract.frames import Channel
from ..contract.messages import CannotStart, Start, ToEngine
from .checks.canary import CanaryError
from .device.diagnosis import diagnose
from .device.ranks import RankError
from .takeover import Takeover


class Template(ABC):
    _device = torch.device("cpu")  # until an engine has claimed its own

    def run(self, sock: socket.socket) -> None:
        """Serve until the supervisor goes, or until a fault, which the last frame then names."""
        channel = Channel(sock, ToEngine)
        try:
            with torch.inference_mode():
                start = channel.receive()
                self._serve(channel, start, Takeover(channel, start))
        except (EOFError, ConnectionError):
            pass  # the supervisor closed the channel
        except StartupError as error:
            channel.send(CannotStart(str(error)))
        except CanaryError as error:
            channel.send(Fault(FaultKind.CANARY, str(error)))
        except Exception as error:
            traceback.print_exc()
            cause = error.__cause__ if isinstance(error, RankError) else error
            assert isinstance(cause, Exception)
            channel.send(diagnose(cause, self._device))

    @abstractmethod
    def _serve(self, channel: Channel, start: Start, takeover: Takeover) -> None: ...
