"""What this machine can run, and how much of a GPU a call may take."""

from fulmen import _native
from fulmen._core.arguments import integer


def backends() -> dict[str, list[str]]:
    """Each device ("cpu", "cuda:0", ...) with the back ends that it can run, slowest first."""
    devices = {"cpu": (_native.CPU, 0)}
    for index in range(_native.device_count(_native.GPU)):
        devices[f"cuda:{index}"] = (_native.GPU, index)
    return {
        name: [
            backend
            for backend, number in _native.BACKENDS.items()
            if backend != "auto" and _native.objection(*device, number) is None
        ]
        for name, device in devices.items()
    }


def set_max_sms(count: int | None) -> None:
    """Makes the process's later GPU calls plan for at most `count` SMs, or with None for all.

    Their persistent kernels then leave the rest to other streams, say for communication. The last
    bits of sums may change with it, and a CUDA graph keeps the limit that it was captured under.
    """
    _native.set_max_sms(0 if count is None else integer("count", count, 2))


def get_max_sms() -> int | None:
    """What `set_max_sms` last set."""
    return _native.get_max_sms() or None


def why_no_gpu() -> str | None:
    """Why the first GPU cannot be used, or None if it can."""
    objection = _native.objection(_native.GPU, 0, _native.BACKENDS["auto"])
    return objection and objection.split(": ", 1)[-1]
