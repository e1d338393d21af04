"""`pytest --backend ray` runs the collectors' tests, unchanged, with their workers on Ray."""

import contextlib
import gc
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import rollstream
from tests.support import leftovers, offline, ray_forks

TESTS = Path(__file__).parents[1]
# test_ray.py starts a Ray of its own, and VecNorm's shared memory is refused on Ray.
LEFT_OUT = {
    "process": ["ray_backend"],
    "ray": ["test_ray.py", "torch_envs/test_vecnorm.py"],
}
MARKERS = {
    "process_only": "is about local processes or shared memory, so `--backend ray` leaves it out",
    "own_ray": "starts or joins a Ray itself, so the shared one is not running",
    "on_ray(*ids)": "`--selection` runs it on Ray; if ids are given, only those cases",
}


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["process", "ray"], default="process")
    parser.addoption("--selection", action="store_true", help="on Ray, only a short selection")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.option.backend == "ray" and not offline.is_active():
        raise pytest.UsageError("Ray runs only under `python -m tests.support.offline pytest ...`.")


def pytest_ignore_collect(collection_path, config):
    return collection_path in [TESTS / path for path in LEFT_OUT[config.option.backend]] or None


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if item.path.parent.name == "ray_backend":
            return config.option.backend == "ray"
        if config.option.backend == "process":
            return True
        if not config.option.selection:
            params = item.callspec.params if hasattr(item, "callspec") else {}
            if item.path.parent.name == "promises" and params.get("path") != "workers":
                return False
            in_process = params.get("kind") is rollstream.SyncDataCollector
            return not (in_process or item.get_closest_marker("process_only"))
        chosen = item.get_closest_marker("on_ray")
        return chosen and (not chosen.args or item.callspec.id in chosen.args)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    wanted = filter(is_wanted, items)  # in an order in which the shared Ray starts only once
    items[:] = sorted(wanted, key=lambda item: not item.get_closest_marker("own_ray"))


def live_actors():
    from ray._private import state

    return [actor["Pid"] for actor in state.actors().values() if actor["State"] != "DEAD"]


@contextlib.contextmanager
def _forking_server():
    from rollstream.collectors.worker_group import PRELOAD
    from rollstream.workers.launcher import warm_up

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(ray_forks.SOCKET)
        listener.listen()
        fds = listener.fileno(), warm_up(PRELOAD).fileno()
        command = [sys.executable, "-c", f"from {ray_forks.__name__} import serve; serve{fds}"]
        with subprocess.Popen(command, cwd=TESTS.parent, stdin=subprocess.PIPE, pass_fds=fds):
            yield


@pytest.fixture(scope="session")
def shared_ray():
    """Makes Ray the default backend. Gives a switch for the Ray that a collector would start."""
    from rollstream.collectors import base
    from rollstream.workers.ray.cluster import Connection, ray_constants

    held = []

    def switch(on):
        if on and not held:
            with mock.patch.object(ray_constants, "SETUP_WORKER_FILENAME", ray_forks.__file__):
                held.append(Connection.hold(None, None))
        elif held and not on:
            held.pop().release()

    def resolve(collector, accepted, given, original=base.resolve):
        has_workers = "backend" in accepted.__annotations__
        return original(collector, accepted, {"backend": "ray", **given} if has_workers else given)

    with _forking_server(), mock.patch.object(base, "resolve", resolve):
        yield switch
        switch(False)


@pytest.fixture(autouse=True)
def no_actor_outlives_its_test(request):
    is_on_ray = request.config.option.backend == "ray"
    shares = is_on_ray and not request.node.get_closest_marker("own_ray")
    if is_on_ray:
        request.getfixturevalue("shared_ray")(shares)
    yield
    if shares and live_actors():
        gc.collect()
        leftovers.wait_until(lambda: not live_actors())
