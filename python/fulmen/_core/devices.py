"""What this machine can run."""

from fulmen import _native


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


def why_no_gpu() -> str | None:
    """Why the first GPU cannot be used, or None if it can."""
    objection = _native.objection(_native.GPU, 0, _native.BACKENDS["auto"])
    return objection and objection.split(": ", 1)[-1]
