"""How the ranks of a new group find each other, through PyTorch or MPI."""

import sys
from typing import Any, Literal, Protocol

from fulmen._ops.exchange.messengers import GlooMessenger, Messenger, MpiMessenger

Cause = Literal["timeout", "overflow", "mismatch"]


class GroupError(RuntimeError):
    """A group has failed, for good; it can still be closed.

    Attributes:
        cause: "timeout" if the rank did not send in time or has gone, "overflow" if it had more
            rows than there was room for, or "mismatch" if it made another call or gave other sizes.
        rank: the rank at fault; None if several NCCL peers fell silent, as a dead one makes them.
    """

    def __init__(self, message: str, cause: Cause, rank: int | None) -> None:
        super().__init__(message, cause, rank)
        self.cause, self.rank = cause, rank

    def __str__(self) -> str:
        return str(self.args[0])


class Meeting(Protocol):
    rank: int
    ranks: int

    def gather(self, word: bytes) -> list[bytes]:
        """Every rank's word, in order."""

    def messenger(self, timeout: float) -> Messenger: ...

    def nccl(self, device: str) -> int:
        """The address of an ncclComm_t, or 0."""


class MpiMeeting:
    def __init__(self, communicator: Any, nccl: int) -> None:
        mpi = sys.modules.get("mpi4py.MPI")
        if not (mpi and isinstance(communicator, mpi.Intracomm) and communicator):
            raise TypeError(f"communicator: expected an mpi4py Intracomm, got {communicator!r}")
        self._communicator, self._nccl = communicator, nccl
        self.rank: int = communicator.rank
        self.ranks: int = communicator.size

    def gather(self, word: bytes) -> list[bytes]:
        return list(self._communicator.allgather(word))

    def messenger(self, timeout: float) -> Messenger:
        return MpiMessenger(self._communicator)

    def nccl(self, device: str) -> int:
        return self._nccl


class TorchMeeting:
    """Through the process group's store, which works under any back end and tells who is absent."""

    def __init__(self, process_group: Any) -> None:
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_initialized()):
            raise ValueError("process_group: call torch.distributed.init_process_group first")
        self._distributed = distributed
        self._group = distributed.group.WORLD if process_group is None else process_group
        if not isinstance(self._group, distributed.ProcessGroup):
            raise TypeError(
                f"process_group: expected one that this process is in, got {process_group!r}"
            )
        self.rank: int = self._group.rank()
        self.ranks: int = self._group.size()
        store = self._group.get_group_store()
        number = store.add(f"fulmen/groups/{self.rank}", 1)
        self._store = distributed.PrefixStore(f"fulmen/{number}", store)
        self._gathers = 0
        self.gather(b"here")  # neither Gloo nor NCCL would say who is not

    def gather(self, word: bytes) -> list[bytes]:
        self._gathers += 1
        keys = [f"gather/{self._gathers}/{rank}" for rank in range(self.ranks)]
        self._store.set(keys[self.rank], word)
        try:
            self._store.wait(keys)
        except RuntimeError as error:
            for rank, key in enumerate(keys):
                if not self._store.check([key]):
                    message = f"rank {rank} did not join within the process group's timeout"
                    raise GroupError(message, "timeout", rank) from error
        return list(self._store.multi_get(keys))

    def messenger(self, timeout: float) -> Messenger:
        return GlooMessenger(self._store, self.rank, self.ranks, timeout)

    def nccl(self, device: str) -> int:
        if "cuda:nccl" not in self._distributed.get_backend_config(self._group):
            return 0
        torch = sys.modules["torch"]
        with torch.cuda.device(device):
            # PyTorch makes the communicator at its first use.
            self._distributed.all_reduce(torch.zeros(1, device=device), group=self._group)
            torch.cuda.synchronize()
            backend = self._group._get_backend(torch.device(device))
            # No public function gives it, and its name depends on the release.
            found = getattr(backend, "_comm_ptr", None) or getattr(backend, "comm_ptr", 0)
            return int(found() if callable(found) else found)
