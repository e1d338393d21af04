"""This process's connection to Ray, which pools share, and what the cluster has to offer."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from rollstream.common.extras import needs_extra
from rollstream.workers.process_settings import unbind

_CONNECT_SECONDS = 30.0
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: loopback only, on any system
    "RAY_USAGE_STATS_ENABLED": "0",
}
_STANDARD = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Also undoes what Ray itself sets."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


with needs_extra("ray", "backend='ray'"), _environment({}):
    import ray as ray
    from ray._private import ray_constants, services, state, utils


class Connection:
    """Lasts while any pool holds it, and then ends only what it has begun.

    Attributes:
        is_private: Whether we started this Ray, which is then this machine alone.
    """

    _current: Connection | None = None
    _lock = threading.RLock()
    _is_inherited = False

    def __init__(self, address: str | None, patience: float | None) -> None:
        self._holders = 0
        self._ended = threading.Event()
        self._is_ours = not ray.is_initialized()
        self.is_private = False
        if self._is_ours:
            # That of RAY_ADDRESS or `ray start`, but never another script's own Ray.
            address = address or services.get_ray_address_from_environment(None, None)
            self.is_private = address in (None, "local")
            if self.is_private:
                self._start_from_a_lasting_thread()
            else:
                _join(address, min(patience or _CONNECT_SECONDS, _CONNECT_SECONDS))
        if ray.util.client.ray.is_connected():
            raise ValueError("backend='ray' cannot use Ray Client. Run on a node of the cluster.")
        self._identity = _identity()

    @classmethod
    def hold(cls, address: str | None, patience: float | None) -> Connection:
        if cls._is_inherited:
            raise RuntimeError(
                "This process is a fork of one that is connected to Ray, which cannot be used from "
                "here. Use backend='process', or start this process with 'spawn'."
            )
        with cls._lock:
            if address is not None and ray.is_initialized():
                _require_connected_to(address)
            if cls._current is None or not cls._current.is_alive:
                cls._current = cls(address, patience)
            cls._current._holders += 1
            return cls._current

    @classmethod
    def _after_fork(cls) -> None:
        cls._is_inherited, cls._lock = ray.is_initialized(), threading.RLock()

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                if self._is_ours and self.is_alive:
                    ray.shutdown(wait_for_processes=True)
                self._ended.set()

    @property
    def is_alive(self) -> bool:
        """Ask before each use of Ray, which after `ray.shutdown()` would start another unasked."""
        return ray.is_initialized() and _identity() is self._identity

    def _start_from_a_lasting_thread(self) -> None:
        """On Linux, Ray's processes die with the thread that started them."""
        if threading.current_thread() is threading.main_thread():
            _start()
            return
        started: Future[None] = Future()

        def keep() -> None:
            try:
                _start()
            except BaseException as error:
                started.set_exception(error)
            else:
                started.set_result(None)
                self._ended.wait()

        threading.Thread(target=keep, name="rollstream-ray", daemon=True).start()
        started.result()


if os.name == "posix":
    os.register_at_fork(after_in_child=Connection._after_fork)


def _identity() -> object:
    """Something that each `ray.init` makes anew."""
    return ray._private.worker.global_worker.node


def _init(variables: Mapping[str, str], **options: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with _environment(variables):
            ray.init(logging_level="warning", **options)
    except KeyboardInterrupt:
        ray.shutdown()  # or a connection that is half made would pass for the user's
        raise
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # the user's may save a checkpoint


def _start() -> None:
    """Starts a Ray that listens on loopback, and asks nothing of any other address."""
    # Ray reads the variable at import. And even without a dashboard it starts the dashboard's
    # process, whose only work then is to ask cloud metadata services, for the usage report.
    originals = ray_constants.ENABLE_RAY_CLUSTER, services.start_api_server
    ray_constants.ENABLE_RAY_CLUSTER = False
    services.start_api_server = lambda *args, **kwargs: (None, None)
    try:
        with _own_processes():
            _init(_PRIVATE, address="local", include_dashboard=False)
    finally:
        ray_constants.ENABLE_RAY_CLUSTER, services.start_api_server = originals


@contextlib.contextmanager
def _own_processes() -> Iterator[None]:
    """Keeps Ray's processes out of our process group, and ends them if its start is cut short.

    A SIGTERM for the group, as from `timeout`, would take the workers away from a handler that
    wants a checkpoint. And `ray.shutdown()` knows nothing of a Ray that has not finished starting.
    """
    original = services.ConsolePopen
    started: list[subprocess.Popen[bytes]] = []
    apart = utils.detect_fate_sharing_support()  # without it, Ray ends them by way of the group

    def start(*args: Any, **kwargs: Any) -> subprocess.Popen[bytes]:
        started.append(original(*args, **kwargs, start_new_session=apart))
        unbind(started[-1].pid)
        return started[-1]

    services.ConsolePopen = start
    try:
        yield
    except BaseException:
        for process in reversed(started):
            process.kill()
            process.wait()
        raise
    finally:
        services.ConsolePopen = original


def _join(address: str, patience: float) -> None:
    if address != "auto":
        host, _, port = address.rpartition(":")
        if "/" in host or not port.isdecimal():
            raise ValueError(f"RAY_ADDRESS must be 'host:port' or 'auto', not {address!r}.")
        try:  # Ray would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), patience).close()
        except OSError as error:
            raise ConnectionError(
                f"No Ray cluster answers at {address} ({error}). Start one there, or name another "
                "in backend_options['address']."
            ) from None
    _init({}, address=address)


def _require_connected_to(address: str) -> None:
    current = ray.get_runtime_context().gcs_address
    if address not in ("auto", current) and not _resolve(address) & _resolve(current):
        raise ValueError(
            f"backend_options names the Ray at {address}, but this process is connected to the one "
            f"at {current}, and can have only one. Leave the address out, or disconnect first."
        )


def _resolve(address: str) -> set[tuple[object, str]]:
    host, _, port = address.rpartition(":")
    if host in ("localhost", "127.0.0.1", "[::1]"):
        return {(host, port), (ray.util.get_node_ip_address(), port)}
    try:
        return {(found[4][0], port) for found in socket.getaddrinfo(host.strip("[]"), None)}
    except OSError:
        return set()


def amounts(need: Mapping[str, Any]) -> dict[str, float]:
    """The resources in an actor's options, by Ray's names for them."""
    named = {resource: need.get(key) for key, resource in _STANDARD.items()}
    return {name: n for name, n in {**named, **need.get("resources", {})}.items() if n}


def shortage(need: Mapping[str, Any]) -> str | None:
    """Why an actor with these options may still be waiting, unless it is only slow to start."""
    wanted, nodes = amounts(need), state.available_resources_per_node().values()
    strategy = need.get("scheduling_strategy")
    if not isinstance(strategy, str | None):  # what a placement group holds never looks free
        return f"it needs {wanted}, and its {type(strategy).__name__} leads to no node with that"
    if not any(all(free.get(name, 0) >= n for name, n in wanted.items()) for free in nodes):
        total = ray.cluster_resources()
        most = {name: max((free.get(name, 0) for free in nodes), default=0) for name in wanted}
        short = [name for name, n in wanted.items() if most[name] < n] or list(wanted)
        return "; ".join(
            f"it needs {wanted[name]:g} {name}, and the cluster has {total.get(name, 0):g} in all, "
            f"with at most {most[name]:g} free on one node"
            for name in short
        )
    if selector := need.get("label_selector"):
        return f"no node with room for it has the labels {selector}"
    return None
