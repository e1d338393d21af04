import pytest

from rollstream.policies.compiled.engines import load_engine


@pytest.fixture(scope="session")
def _exports():
    return {}


@pytest.fixture
def exports(monkeypatch, _exports):
    """The digests that this process asks to export. Each is really exported once in a session."""
    engine, asked = load_engine("onnx"), []
    export = engine.export

    def shared(trace, arguments):
        asked.append(trace.digest)
        if trace.digest not in _exports:
            _exports[trace.digest] = export(trace, arguments)
        return _exports[trace.digest]

    monkeypatch.setattr(engine, "export", shared)
    return asked
