import pytest
import torch

from rollstream.policies.compiled import cudagraph, step_recording
from rollstream.rollout.compiled import program
from tests.devices.support import needs_gpu
from tests.devices.test_cudagraph import Recording

ENGINES = [
    "interpreted",
    pytest.param("replayed", marks=pytest.mark.exhaustive),
    pytest.param("compiled", marks=pytest.mark.exhaustive),
    pytest.param("cuda", marks=needs_gpu),
]


@pytest.fixture
def interpreted(monkeypatch):
    """Runs a recording's operators as they are, since compiling them takes seconds."""
    monkeypatch.setattr(program, "_fuse", lambda recording, arguments: recording.module)


@pytest.fixture
def replayed(interpreted, monkeypatch):
    """A list of operators and their memory stands in for a CUDA graph."""

    def capture(run, device):
        with Recording() as graph:
            outputs = run()
        return graph.replay, outputs

    monkeypatch.setattr(cudagraph, "_capture", capture)
    for module in (program, step_recording):
        monkeypatch.setattr(module, "CAPTURED", {"cpu"})


@pytest.fixture(params=ENGINES)
def device(request):
    """The device of each way in which a recorded step can run."""
    if request.param in ("interpreted", "replayed"):
        request.getfixturevalue(request.param)
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")
