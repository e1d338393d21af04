"""A private two-way message channel between two processes, which can also carry descriptors."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import pickle
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from rollstream.workers.libc import memfd_create

#: Whether `anonymous_file` takes no room on a disk.
FILES_IN_MEMORY = sys.platform == "linux"

_HEADER = struct.Struct("=QB")  # the payload's size, or a signal; and one of these:
_INLINE, _IN_FILE, _SIGNAL = range(3)
# A larger payload travels in a file. So a send never blocks on a peer that is frozen, and a
# peer that is killed leaves no half message.
_INLINE_LIMIT = 16384 if sys.platform == "linux" else 1024
_RIGHTS_SIZE = 256  # room for some dozens of descriptors
# Some programs restore SIGPIPE's default action, which would end them in a send.
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))

_in_transit = threading.local()


class Owner:
    """Calls `on_drop` when it is dropped.

    That must be a C function. Python swallows a Ctrl-C that arrives in a finalizer's Python code.
    """

    on_drop: Callable[[], object] = int  # does nothing
    __del__ = property(operator.attrgetter("on_drop"))


class Descriptor(Owner):
    """Owns a file descriptor. Sent through a `Channel`, it arrives as a duplicate."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.on_drop = functools.partial(os.closerange, fd, fd + 1)  # which raises nothing

    def fileno(self) -> int:
        return self._fd

    def detach(self) -> int:
        """Hands the descriptor to the caller."""
        fd, self._fd, self.on_drop = self._fd, -1, int
        return fd

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self.detach())

    def __reduce__(self) -> tuple[Any, ...]:
        outgoing = getattr(_in_transit, "outgoing", None)
        if outgoing is None:
            raise TypeError("it holds live workers or shared memory, which cannot be copied")
        outgoing.append(self._fd)
        return _arrived, (len(outgoing) - 1,)


def _arrived(position: int) -> Descriptor:
    descriptor: Descriptor = _in_transit.incoming[position]
    return descriptor


def anonymous_file() -> Descriptor:
    """An empty file that no path leads to, in memory where the system allows."""
    if FILES_IN_MEMORY:
        return Descriptor(memfd_create(b"rollstream"))
    fd, path = tempfile.mkstemp(prefix="rollstream-")
    os.unlink(path)
    return Descriptor(fd)


class _Socket(socket.socket):
    __del__ = socket.SocketType.close  # with no ResourceWarning, if Ctrl-C made us drop it


class Channel:
    """One end of a socket pair that carries pickled messages.

    If an exception cuts `send` or `receive` short, part of a message may be left in it.
    """

    def __init__(self, end: Descriptor) -> None:
        self._socket = _Socket(fileno=end.detach())
        self._socket.settimeout(None)  # whatever socket.setdefaulttimeout() says
        self._socket.set_inheritable(False)

    @classmethod
    def pair(cls) -> tuple[Channel, Descriptor]:
        """This process's end, and the end to hand to the other process."""
        ours, theirs = cls.ends()
        return cls(ours), theirs

    @staticmethod
    def ends() -> tuple[Descriptor, Descriptor]:
        """Both ends of a channel, for two other processes."""
        one, other = socket.socketpair()
        return Descriptor(one.detach()), Descriptor(other.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        """Sends a message, or raises `OSError` if the peer has gone."""
        fds: list[int] = []
        try:
            _in_transit.outgoing = fds
            payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        finally:
            _in_transit.outgoing = None
        if len(payload) <= _INLINE_LIMIT:
            self._transmit(_HEADER.pack(len(payload), _INLINE) + payload, fds)
            return
        with contextlib.closing(anonymous_file()) as spill:
            with open(spill.fileno(), "wb", closefd=False) as file:
                file.write(payload)
                file.seek(0)
            self._transmit(_HEADER.pack(len(payload), _IN_FILE), [*fds, spill.fileno()])

    def signal(self, number: int) -> None:
        """Sends a number, which `receive` returns, as a bare header and with no pickling."""
        self._socket.sendall(_HEADER.pack(number, _SIGNAL), _SEND_FLAGS)

    def _transmit(self, data: bytes, fds: list[int]) -> None:
        if fds:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))
            data = data[self._socket.sendmsg([data], [rights], _SEND_FLAGS) :]
        if data:
            self._socket.sendall(data, _SEND_FLAGS)

    def receive(self) -> Any:
        """Blocks for the next message, or raises `EOFError` if none will come."""
        try:
            header, rights, flags, _ = self._socket.recvmsg(_HEADER.size, _RIGHTS_SIZE)
            if len(header) < _HEADER.size:
                header += self._read(_HEADER.size - len(header))
            size, form = _HEADER.unpack(header)
            if form == _SIGNAL:
                return size
            in_file = form == _IN_FILE
            payload = b"" if in_file else self._read(size)
        except ConnectionError as error:
            raise EOFError from error
        if not (rights or flags):
            return pickle.loads(payload)
        descriptors = [Descriptor(fd) for *_, data in rights for fd in memoryview(data).cast("i")]
        if flags & socket.MSG_CTRUNC:
            raise OSError("Out of file descriptors. Raise the limit with `ulimit -n`.")
        for descriptor in descriptors:
            os.set_inheritable(descriptor.fileno(), False)
        if in_file:
            with open(descriptors[-1].fileno(), "rb", closefd=False) as file:
                payload = file.read()
        try:
            _in_transit.incoming = descriptors
            return pickle.loads(payload)
        finally:
            _in_transit.incoming = None

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := self._socket.recv(size - len(data))):
                raise EOFError
            data += part
        return data

    def hang_up(self) -> None:
        """Gives the peer an EOF, even if a forked child of ours holds a copy of this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
