"""A private two-way message channel between two processes, which can also carry descriptors."""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import struct
import sys
import tempfile
import threading
from typing import Any

_HEADER = struct.Struct("=Q?")  # payload size; whether the payload is in a file
# A larger payload travels in a file. So a send never blocks on a peer that is frozen, and a
# peer that is killed leaves no half message.
_INLINE_LIMIT = 16384 if sys.platform == "linux" else 1024
_RIGHTS_SIZE = 256  # room for some dozens of descriptors
# Some programs restore SIGPIPE's default action, which would end them in a send.
_SEND_FLAGS = int(getattr(socket, "MSG_NOSIGNAL", 0))

_in_transit = threading.local()


class Descriptor:
    """Owns a file descriptor. Sent through a `Channel`, it arrives as a duplicate."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def fileno(self) -> int:
        return self._fd

    def detach(self) -> int:
        """Hands the descriptor to the caller."""
        fd, self._fd = self._fd, -1
        return fd

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self.detach())

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.close()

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
    if hasattr(os, "memfd_create"):
        return Descriptor(os.memfd_create("rollstream"))
    fd, path = tempfile.mkstemp(prefix="rollstream-")
    os.unlink(path)
    return Descriptor(fd)


class Channel:
    """One end of a socket pair that carries pickled messages."""

    def __init__(self, end: Descriptor) -> None:
        self._socket = socket.socket(fileno=end.detach())
        self._socket.settimeout(None)  # whatever socket.setdefaulttimeout() says
        self._socket.set_inheritable(False)

    @classmethod
    def pair(cls) -> tuple[Channel, Descriptor]:
        """This process's end, and the end to hand to the other process."""
        ours, theirs = socket.socketpair()
        return cls(Descriptor(ours.detach())), Descriptor(theirs.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        """Sends a message, or raises `OSError` if the peer has gone."""
        fds: list[int] = []
        _in_transit.outgoing = fds
        try:
            payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        finally:
            _in_transit.outgoing = None
        if len(payload) <= _INLINE_LIMIT:
            self._transmit(_HEADER.pack(len(payload), False) + payload, fds)
            return
        with open(anonymous_file().detach(), "wb") as file:
            file.write(payload)
            file.seek(0)
            self._transmit(_HEADER.pack(len(payload), True), [*fds, file.fileno()])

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
            size, in_file = _HEADER.unpack(header)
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
            with open(descriptors.pop().detach(), "rb") as file:
                payload = file.read()
        _in_transit.incoming = descriptors
        try:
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
