"""Runs a command so that any Ray that it starts reaches loopback only, and leaves no files.

Left alone, Ray finds its own address by way of a public one, asks cloud metadata services where it
is, and reports usage. Run as `python -m tests.support.offline COMMAND...`.
"""

import fcntl
import functools
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}
_MARK = "ROLLSTREAM_OFFLINE"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def is_active():
    return _MARK in os.environ


def forbid_ray():
    """Makes `ray.init` fail, here and in every child, unless this wrapper is around it."""
    if not is_active():
        os.environ.update(SETTINGS, RAY_ADDRESS="only-under-tests.support.offline")


def wrapped(*command):
    return [sys.executable, __file__, *map(str, command)]


@functools.cache
def _unshare():
    """The command that makes a network namespace, where the system allows one."""
    for command in (["unshare", "--net"], ["unshare", "--net", "--map-root-user"]):
        probe = [*command, *wrapped("--loopback", "true")]
        try:
            if subprocess.run(probe, capture_output=True).returncode == 0:
                return [*command, *wrapped("--loopback")]
        except FileNotFoundError:
            break
    return []


def _raise_loopback():
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def run(command):
    """Returns the command's exit code."""
    # Not in TMPDIR: Ray's sockets lie below this folder, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="rs", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # with it, no metadata is asked
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        env.update(SETTINGS, HOME=home, RAY_TMPDIR=home)
        env[_MARK] = "namespace" if _unshare() else "settings"
        child = subprocess.Popen([*_unshare(), *command], env=env)
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        return child.wait()


if __name__ == "__main__":
    if sys.argv[1] == "--loopback":
        _raise_loopback()
        os.execvp(sys.argv[2], sys.argv[2:])
    sys.exit(run(sys.argv[1:]))
