"""Starts Ray's worker processes by forking, for a suite that makes many hundreds of them.

An actor imports Ray twice and its fork server imports torch, which is some five seconds of CPU.
Here the raylet runs this file in place of its own launcher, and a server that has imported Ray
forks the real worker. Actors ask the test process's fork server for their workers. The tests in
tests/ray_backend/test_clusters.py do without all this.
"""

import os
import pickle
import socket
import sys

SOCKET = os.path.expanduser("~/forks")


def serve(listener_fd, forkserver_fd):
    import runpy
    import select
    import signal

    import ray._private.workers.default_worker  # noqa: F401

    from rollstream.workers import launcher
    from rollstream.workers.channel import Channel, Descriptor
    from rollstream.workers.ray import relay  # noqa: F401

    forkserver, listener = Channel(Descriptor(forkserver_fd)), socket.socket(fileno=listener_fd)
    launcher.warm_up = lambda preload, shielded=False: forkserver
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            message, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
            for target, stream in enumerate(streams):
                os.dup2(stream, target)
            sys.argv[:], environ = pickle.loads(message)
            os.environ.update(environ)
            runpy.run_path(sys.argv[0], run_name="__main__")
            return
        client.close()


def launch(arguments):
    """Lives as long as the worker does, since the raylet watches what it has started."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(SOCKET)
        arguments = [each for each in arguments if not each.startswith("--language")]
        socket.send_fds(server, [pickle.dumps((arguments, dict(os.environ)))], [0, 1, 2])
        server.recv(1)


if __name__ == "__main__":
    if any(each.startswith("--serialized-runtime-env-context") for each in sys.argv):
        os.execv(
            sys.executable,
            [sys.executable, "-m", "ray._private.workers.setup_worker", *sys.argv[1:]],
        )
    launch(sys.argv[1:])
