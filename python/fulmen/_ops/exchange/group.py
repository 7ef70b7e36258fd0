"""One rank of a group that exchanges rows; include/fulmen/group.h is the contract."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from fulmen import _native
from fulmen._core.arguments import integer, positive
from fulmen._core.call import call, call_in_graph
from fulmen._core.dynamo import compiled_as
from fulmen._core.groups import register
from fulmen._ops.exchange.meeting import Cause, GroupError, Meeting, MpiMeeting, TorchMeeting
from fulmen._ops.exchange.messengers import Messenger

if TYPE_CHECKING:
    import torch

SEND, COUNT, EXPERTS, RECEIVE = 1, 2, 4, 8  # FM_PHASE_*
_SUCCEEDED, _REFUSED, _FAILED = b"+", b"?", b"!"


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """The sizes of a group, which all its ranks must agree on, and its patience.

    Attributes:
        max_tokens: the most tokens that a rank sends in a round; in `all_to_all`, to each peer.
        max_row_bytes: the widest row with its scales: 2 * hidden for a layer.
        experts: E, a multiple of the R ranks; expert e lives on rank e // (E // R). Only
            `all_to_all` does without.
        max_choices: the largest k.
        synchronize: under NCCL, exchange counts on the host first, so that only real rows travel
            instead of the whole capacity. No graph can capture that.
        timeout: of each wait for a peer, in seconds.
    """

    max_tokens: int
    max_row_bytes: int
    experts: int | None = None
    max_choices: int = 1
    synchronize: bool = False
    timeout: float = 60.0

    def __post_init__(self) -> None:
        for name in ("max_tokens", "max_row_bytes", "max_choices"):
            integer(name, getattr(self, name), 1)
        if self.experts is not None:
            integer("experts", self.experts, 1)
        positive("timeout", self.timeout)


def _device_name(device: object) -> str:
    """As `backends` spells it."""
    name = str(device)
    if name == "cuda":
        module = sys.modules.get("torch")
        return f"cuda:{module.cuda.current_device() if module else 0}"
    if not re.fullmatch(r"cpu|cuda:\d{1,4}", name):
        raise ValueError(f"device: expected cpu, cuda or cuda:N, got {device!r}")
    return name


def _together(meeting: Meeting, step: Callable[[], bytes]) -> bytes:
    """Every rank's result of a step, joined. If it fails on one rank, it raises on all."""
    try:
        word = _SUCCEEDED + step()
    except (ValueError, RuntimeError) as error:
        word = (_REFUSED if isinstance(error, ValueError) else _FAILED) + str(error).encode()
    words = meeting.gather(word)
    for rank, word in enumerate(words):
        if not word.startswith(_SUCCEEDED):
            kind = ValueError if word.startswith(_REFUSED) else RuntimeError
            raise kind(f"on rank {rank}: {word[1:].decode()}")
    return b"".join(word[1:] for word in words)


def _destroy(address: int, messenger: Messenger | None) -> None:
    """The messenger is here to stay alive until the library has closed it."""
    _native.group_destroy(address)


class Group:
    """One rank's end of a group, from `from_torch`, `from_mpi` or `in_process`.

    All ranks make the same exchanges in the same order, one at a time. The group owns the memory
    that rows pass through, so it must outlive any CUDA graph that captured its calls.

    Attributes:
        rank, ranks: this rank's number, and how many there are.
        local_experts: how many experts each rank serves.
        device: "cpu" or "cuda:N", where its arrays must be.
    """

    def __init__(
        self, config: GroupConfig, rank: int, ranks: int, device: str | torch.device
    ) -> None:
        if not isinstance(config, GroupConfig):
            raise TypeError(f"config: expected a GroupConfig, got {type(config).__name__}")
        self.config, self.rank, self.ranks, self.device = config, rank, ranks, _device_name(device)
        self.local_experts = (config.experts or ranks) // ranks
        index = self.device.partition(":")[2]
        self._place = (_native.GPU, int(index)) if index else (_native.CPU, 0)
        self._lock = threading.Lock()
        self._messenger: Messenger | None = None
        self._address = 0
        self._destroy: Callable[[], object] = lambda: None
        self._number = register(self)

    @classmethod
    def from_torch(
        cls,
        config: GroupConfig,
        process_group: torch.distributed.ProcessGroup | None = None,
        *,
        device: str | torch.device,
        machine: int = 0,
    ) -> Group:
        """Every rank of the process group, or of the default one, calls this.

        Between machines, GPU ranks use that group's NCCL communicator, and CPU ranks use Gloo.
        Ranks that give different `machine`s count as on different ones, even if they are not.
        """
        meeting = TorchMeeting(process_group)
        return cls(config, meeting.rank, meeting.ranks, device)._join(meeting, machine)

    @classmethod
    def from_mpi(
        cls,
        config: GroupConfig,
        communicator: Any,
        *,
        device: str | torch.device,
        machine: int = 0,
        nccl: int = 0,
    ) -> Group:
        """Every rank of the mpi4py communicator calls this.

        Between machines, CPU ranks use MPI, and GPU ranks need `nccl`, the address of an ncclComm_t
        of the same ranks. `machine` is as in `from_torch`.
        """
        meeting = MpiMeeting(communicator, integer("nccl", nccl, 0))
        return cls(config, meeting.rank, meeting.ranks, device)._join(meeting, machine)

    @classmethod
    def in_process(cls, config: GroupConfig, devices: Sequence[str | torch.device]) -> list[Group]:
        """A rank for each device, which may repeat. Ranks that share a thread or a stream must all
        send before any receives."""
        if isinstance(devices, str) or not isinstance(devices, Sequence) or not devices:
            raise TypeError(f"devices: expected a list with one for each rank, got {devices!r}")
        groups = [cls(config, rank, len(devices), device) for rank, device in enumerate(devices)]
        addresses = b"".join([group._create(0, 0) for group in groups])
        for group in groups:
            group._connect(addresses)
        return groups

    def _join(self, meeting: Meeting, machine: int) -> Group:
        machine = integer("machine", machine, 0)
        on_cpu = self.device == "cpu"
        # What follows waits for all ranks, but only for those on one kind of device.
        kinds = meeting.gather(b"the CPU" if on_cpu else b"a GPU")
        for rank, kind in enumerate(kinds):
            if kind != kinds[0]:
                raise ValueError(f"device: rank {rank} is on {kind.decode()}, but rank 0 is not")
        if on_cpu and self.ranks > 1:
            self._messenger = meeting.messenger(self.config.timeout)
        nccl = 0 if on_cpu else meeting.nccl(self.device)
        try:
            addresses = _together(meeting, lambda: self._create(machine, nccl))
            # No rank goes on, and perhaps ends, before its peers have mapped its memory.
            _together(meeting, lambda: self._connect(addresses))
        except BaseException:
            self.close()
            raise
        return self

    def _create(self, machine: int, nccl: int) -> bytes:
        config = self.config
        self._address, address = _native.group_create(
            *self._place,
            self.rank,
            self.ranks,
            config.experts or 0,
            config.max_tokens,
            config.max_choices,
            config.max_row_bytes,
            bool(config.synchronize),
            config.timeout,
            machine,
            nccl,
            self._messenger,
        )
        self._destroy = weakref.finalize(self, _destroy, self._address, self._messenger)
        return address

    def _connect(self, addresses: bytes) -> bytes:
        _native.group_connect(self._address, addresses)
        return b""

    def _open_address(self) -> int:
        if not self._address:
            raise ValueError("group: expected an open one, got one that is closed")
        return self._address

    def _raise_failure(self, *device_and_stream: int) -> None:
        if failure := _native.group_failure(self._open_address(), *device_and_stream):
            message, cause, rank = failure
            source = self._messenger.error if self._messenger else None
            raise GroupError(message, cast(Cause, cause), None if rank < 0 else rank) from source

    def _call(
        self, operation: str, backend: str, threads: int | None, phases: int, *fields: object
    ) -> Any:
        with self._lock:
            try:
                return call(operation, backend, threads, *fields, self._open_address(), phases)
            except RuntimeError:
                if self._messenger and isinstance(self._messenger.error, KeyboardInterrupt):
                    raise KeyboardInterrupt from None
                # A send's failure waits for its receive, which sees the peers' messages through.
                if not phases & (COUNT | RECEIVE) and _native.group_failure(self._address):
                    return None
                self._raise_failure()
                raise

    def check(self, *, wait: bool = True) -> None:
        """Raises `GroupError` if the group has failed.

        On the CPU a failed round's `receive` raises. A GPU meets a failure after that call has
        returned, and gives counts of 0 and sums of NaN, so check before you trust a result.

        Args:
            wait: first wait for the current stream, within the timeout. False tells what is known.
        """
        module = sys.modules.get("torch")
        with self._lock:
            if wait and self.device != "cpu" and module:
                if module.cuda.is_current_stream_capturing():
                    raise ValueError(
                        "a graph cannot capture a wait for the GPU: check after the capture, "
                        "and give a dispatch max_rows, out or low_latency"
                    )
                stream = module.cuda.current_stream(self.device).cuda_stream
                self._raise_failure(*self._place, stream)
            else:
                self._raise_failure()

    def close(self) -> None:
        """Frees this rank's memory, in any state. Garbage collection does too."""
        with self._lock:
            self._address = 0
            self._destroy()

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a Group belongs to its process, and cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<fulmen.Group: rank {self.rank} of {self.ranks} on {self.device}>"


def _traced_exchange(
    group: Group, operation: str, backend: str, threads: int | None, phases: int, *fields: object
) -> Any:
    how = operation, backend, threads
    ending = group._number, phases
    return call_in_graph(lambda: group._call(*how, phases, *fields), *how, fields + ending)


@compiled_as(_traced_exchange)  # on the method itself, a graph break would lose its `self`
def exchange(group: Group, *arguments: Any) -> Any:
    """Runs some phases of a round: takes the operation, back end, threads, phases and fields."""
    return group._call(*arguments)


def capacity_of(group: object, capacity: int | None) -> int:
    """A call's capacity, once its group is known to be one."""
    if not isinstance(group, Group):
        raise TypeError(f"group: expected a fulmen.Group, got {type(group).__name__}")
    most = group.config.max_tokens
    return int(most) if capacity is None else integer("capacity", capacity, 1, most)
