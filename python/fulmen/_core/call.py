"""The one way from an operation's Python function into the extension."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

from fulmen import _native
from fulmen._core.arguments import choice, integer
from fulmen._core.dynamo import compiled_as
from fulmen._core.frameworks import BY_TYPE, framework_of

Arguments = ParamSpec("Arguments")

_AUTO = "auto"  # the very object that is every operation's default
_MAX_THREADS = 1024


class _Thread(threading.local):
    """Not a ContextVar, which Dynamo cannot read."""

    def __init__(self) -> None:
        self.is_planning = False


_thread = _Thread()
_planners: list[None] = []  # one for each plan in any thread; quicker to ask than `_thread`


@dataclass(frozen=True)
class Plan:
    """The kernel that a call would run, and the scratch memory that it would allocate."""

    kernel: str
    workspace_bytes: int


class _Planned(BaseException):
    """Carries a checked call out of the function that was about to make it."""

    def __init__(self, found: Plan, operation: str, fields: tuple[object, ...]) -> None:
        self.plan, self.operation, self.fields = found, operation, fields


def _planned(operation: Callable[..., object], /, *args: object, **kwargs: object) -> _Planned:
    was_planning, _thread.is_planning = _thread.is_planning, True
    _planners.append(None)
    try:
        operation(*args, **kwargs)
    except _Planned as planned:
        return planned.with_traceback(None)
    finally:
        _planners.pop()
        _thread.is_planning = was_planning
    raise TypeError(f"operation: expected one of Fulmen's, got {operation!r}")


def is_planning() -> bool:
    return _thread.is_planning


def plan(
    operation: Callable[Arguments, object], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Plan:
    """Checks the call `operation(*args, **kwargs)` and says what it would do, without doing it."""
    return _planned(operation, *args, **kwargs).plan


def intercept(operation: Callable[..., object], /, **kwargs: object) -> tuple[str, dict[str, Any]]:
    """Checks a call, and returns the C operation and the fields that it would have passed."""
    planned = _planned(operation, **kwargs)
    names = [name for name, _ in _native.fields(_native.OPERATIONS[planned.operation])]
    return planned.operation, dict(zip(names, planned.fields, strict=True))


def call_in_graph(
    eagerly: Callable[[], Any],
    operation: str,
    backend: str,
    threads: int | None,
    fields: tuple[object, ...],
) -> Any:
    """For Dynamo to trace. A call that its graph cannot hold is made `eagerly`, after a break."""
    from fulmen._core import tracing

    if _thread.is_planning or not tracing.can_compile(fields[0]):
        return tracing.between_graphs(eagerly)
    backend_number = choice("backend", backend, _native.BACKENDS)
    count = 0 if threads is None else integer("threads", threads, 1, _MAX_THREADS)
    return tracing.record(operation, backend_number, count, fields)


def _traced_call(operation: str, backend: str, threads: int | None, *fields: object) -> Any:
    how = operation, backend, threads
    return call_in_graph(lambda: call(*how, *fields), *how, fields)


@compiled_as(_traced_call)
def call(operation: str, backend: str, threads: int | None, *fields: object) -> Any:
    """Runs `fm_<operation>` on the fields that python/native/operations.c lists for it.

    An output field is None if it is not wanted, or else (the caller's array or None, dtype, shape).
    A fourth item of True zeroes a new array, for a call that may leave some of it unwritten.
    """
    backend_number = 0 if backend is _AUTO else choice("backend", backend, _native.BACKENDS)
    count = 0 if threads is None else integer("threads", threads, 1, _MAX_THREADS)
    number = _native.OPERATIONS[operation]
    if _planners and _thread.is_planning:
        raise _Planned(
            Plan(*_native.plan(number, backend_number, count, *fields)), operation, fields
        )
    framework = BY_TYPE.get(type(fields[0]))
    if framework is None or framework.may_be_watched():
        framework = framework_of(_native.fields(number)[0][0], fields[0])
        if framework.may_be_watched() or type(fields[0]) not in BY_TYPE:
            from fulmen._core import tracing

            if tracing.is_recorded(operation, fields):
                return tracing.record(operation, backend_number, count, fields)
    return _native.run(number, backend_number, count, *fields)
