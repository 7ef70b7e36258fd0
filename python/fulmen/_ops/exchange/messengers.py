"""What carries CPU ranks' messages between machines: `fm_messenger` in include/fulmen/group.h."""

import ctypes
import sys
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

_FAILED = -1


def _bytes_at(address: int, count: int) -> Any:
    return (ctypes.c_ubyte * count).from_address(address)


class Messenger(ABC):
    def __init__(self) -> None:
        self.error: BaseException | None = None  # the first, which C cannot carry to its caller
        self._pending: dict[int, list[Any]] = {}

    def step(self, name: str, *values: int) -> int:
        """What python/native/group.c calls."""
        try:
            return int(getattr(self, name)(*values) or 0)
        except BaseException as error:
            self.error = self.error or error.with_traceback(None)
            return _FAILED

    @abstractmethod
    def post(self, peer: int, message: int, size: int, reply: int, room: int) -> None: ...

    @abstractmethod
    def poll(self, peer: int) -> bool: ...

    @abstractmethod
    def close(self) -> int: ...


class MpiMessenger(Messenger):
    """On a duplicate of the communicator, so that no message meets the program's."""

    def __init__(self, communicator: Any) -> None:
        super().__init__()
        self._mpi = sys.modules["mpi4py.MPI"]
        self._communicator = communicator.Dup()

    def post(self, peer: int, message: int, size: int, reply: int, room: int) -> None:
        requests = self._pending[peer] = []
        requests.append(self._communicator.Irecv([_bytes_at(reply, room), self._mpi.BYTE], peer))
        requests.append(self._communicator.Isend([_bytes_at(message, size), self._mpi.BYTE], peer))

    def poll(self, peer: int) -> bool:
        return bool(self._mpi.Request.Testall(self._pending.get(peer, [])))

    def close(self) -> int:
        if self._mpi.Is_finalized() or not self._communicator:
            return 0
        if unfinished := [self._pending[peer] for peer in self._pending if not self.poll(peer)]:
            for receive, *_ in unfinished:
                if not receive.Test():
                    receive.Cancel()
            return _FAILED
        self._communicator.Free()
        return 0


class GlooMessenger(Messenger):
    """On connections of its own, because a timeout makes Gloo drop all of a process group's."""

    _MESSAGE, _FAREWELL = range(2)

    def __init__(self, store: Any, rank: int, ranks: int, timeout: float) -> None:
        super().__init__()
        self._torch = sys.modules["torch"]
        self._gloo = self._torch.distributed.ProcessGroupGloo(store, rank, ranks, store.timeout)
        self._timeout = timedelta(seconds=max(timeout, 1e-3))  # to Gloo, 0 ms means its default

    def _swap(self, peer: int, message: Any, reply: Any, tag: int) -> None:
        sent, received = (
            self._torch.frombuffer(buffer, dtype=self._torch.uint8) for buffer in (message, reply)
        )
        works = self._pending[peer] = []
        works.append(self._gloo.recv([received], peer, tag))
        works.append(self._gloo.send([sent], peer, tag))

    def post(self, peer: int, message: int, size: int, reply: int, room: int) -> None:
        self._swap(peer, _bytes_at(message, size), _bytes_at(reply, room), self._MESSAGE)

    def poll(self, peer: int) -> bool:
        """Gloo cannot be polled. Waiting holds up no other peer, since its own thread moves the
        bytes."""
        works = self._pending.get(peer, [])
        while works:
            works[0].wait(self._timeout)
            del works[0]
        return True

    def close(self) -> int:
        """Gloo resets a connection that it closes, which would lose what a slower peer has not yet
        read. So the peers take leave of each other first."""
        try:
            if self.error or any(self._pending.values()):
                return _FAILED
            for peer in self._pending:
                self._swap(peer, bytearray(1), bytearray(1), self._FAREWELL)
            for peer in self._pending:
                self.poll(peer)
        except RuntimeError:  # the peer has gone, and the messages' memory is not in use
            pass
        finally:
            self._pending, self._gloo = {}, None
        return 0
