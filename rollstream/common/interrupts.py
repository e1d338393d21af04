"""Makes Ctrl-C come out of a method as `KeyboardInterrupt`, and shuts its object down.

Python raises `KeyboardInterrupt` wherever the program happens to be. A finalizer or a bare `except`
swallows it there, native code turns it into another error, and a context manager that is cut short
leaves a lock held or a global setting changed.
"""

from __future__ import annotations

# `signal` wraps these functions in a look-up of enums, which would cost each batch 25 microseconds.
import _signal  # type: ignore[import-not-found]
import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol, TypeVar, cast

_Method = TypeVar("_Method", bound=Callable[..., Any])
#: The packages whose `with` blocks set modes, such as `no_grad`, and never wait for long.
_QUICK = ("rollstream", "torch", "tensordict")
_Result = TypeVar("_Result")


class Interruptible(Protocol):
    def _stop_soon(self) -> None:
        """Makes the call that is under way end at its next step or wait."""

    def _abort(self, error: BaseException) -> None:
        """Shuts down, since a call was cut off at an unknown point."""


def aborts_on_unwinding(method: _Method) -> _Method:
    """Aborts an `Interruptible` when `KeyboardInterrupt` or `SystemExit` leaves its method.

    It costs next to nothing, so it suits a method that is called at every step.
    """

    @functools.wraps(method)
    def guarded(self: Interruptible, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception:
            raise
        except BaseException as error:
            self._abort(error)
            raise

    return cast(_Method, guarded)


def aborts_on_interrupt(method: _Method) -> _Method:
    """The same, and a Ctrl-C comes out even if something on the way has caught it."""

    @functools.wraps(method)
    def watched(self: Interruptible, /, *args: Any, **kwargs: Any) -> Any:
        handler, earlier = _Handler(self), sys.exc_info()[1]
        try:
            handler.install()
            result = method(self, *args, **kwargs)
        except Exception as error:
            if handler.pressed or _hides_interrupt(error, earlier):
                raise KeyboardInterrupt from None
            raise
        finally:
            handler.remove()
        if handler.pressed:
            raise KeyboardInterrupt
        return result

    return aborts_on_unwinding(cast(_Method, watched))


def _hides_interrupt(error: BaseException | None, earlier: BaseException | None) -> bool:
    """Whether an error arose in handling a Ctrl-C, other than one that the caller is handling."""
    while error is not None and error is not earlier:
        if isinstance(error, KeyboardInterrupt):
            return True
        error = error.__context__
    return False


class _Handler:
    """Stands in for Python's own SIGINT handler. One that the user has set is left alone."""

    def __init__(self, owner: Interruptible) -> None:
        self.pressed = False
        self._owner: Interruptible | None = None
        if threading.current_thread() is threading.main_thread():
            is_default = _signal.getsignal(signal.SIGINT) is signal.default_int_handler
            self._owner = owner if is_default else None

    def install(self) -> None:
        if self._owner is not None:
            _signal.signal(signal.SIGINT, self)

    def remove(self) -> None:
        if self._owner is not None:
            if _signal.getsignal(signal.SIGINT) is self:
                _signal.signal(signal.SIGINT, signal.default_int_handler)
            self._owner = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_first, self.pressed = not self.pressed, True
        if is_first and self._owner is not None and _must_finish(frame):
            self._owner._stop_soon()
        else:
            raise KeyboardInterrupt


def _must_finish(frame: FrameType | None) -> bool:
    """Whether the stack is in a finalizer, or in the entry or exit of a quick `with` block."""
    while frame is not None and (caller := frame.f_back) is not None:
        if frame.f_globals is globals():
            return frame.f_code.co_name == "remove"
        name, package = frame.f_code.co_name, caller.f_globals.get("__name__", "").split(".")[0]
        if name == "__del__" or (name in ("__enter__", "__exit__") and package in _QUICK):
            return True
        frame = caller
    return False


def uninterrupted(work: Callable[..., _Result], *args: Any) -> _Result:
    """Calls `work`, and postpones Ctrl-C until it returns. A second Ctrl-C takes effect at once.

    This keeps it out of a save, out of HDF5's calls, whose finalizers would swallow it, and out of
    Ray's calls and futures, where it could leave a lock held that Ray's thread then waits for.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return work(*args)
    presses = 0

    def postpone(number: int, frame: FrameType | None) -> None:
        nonlocal presses
        presses += 1
        if presses > 1:
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, postpone)
        return work(*args)
    finally:
        signal.signal(signal.SIGINT, handler)
        if presses:
            handler(signal.SIGINT, None)


def postpones_interrupt(method: _Method) -> _Method:
    """Makes each call of a method `uninterrupted`."""

    @functools.wraps(method)
    def postponing(*args: Any, **kwargs: Any) -> Any:
        return uninterrupted(functools.partial(method, *args, **kwargs))

    return cast(_Method, postponing)
