"""However the user's process ends, its workers and the simulators that they started end too."""

import pytest

from tests.support.orphans import ENDINGS, STATES, scenario

DEFAULT = {("exception", "idle"), ("SIGKILL", "stuck")}


def cells():
    for ending in ENDINGS:
        for state in STATES:
            if ending.startswith("SIG") or state in ("idle", "stuck"):
                marks = [pytest.mark.exhaustive] * ((ending, state) not in DEFAULT)
                yield pytest.param(ending, state, marks=marks)


@pytest.mark.parametrize(("ending", "state"), list(cells()))
@pytest.mark.process_only
def test_nothing_outlives_the_parent(ending, state, tmp_path):
    outcome = scenario(ending, state, tmp_path)
    assert outcome.survivors == []
    # The parent, the fork server, and two workers with two simulators each.
    assert outcome.processes == (2 if state == "importing" else 8)
    assert outcome.stderr.count("Traceback") == (ending in ("exception", "SIGINT"))
    if state == "idle":
        assert outcome.closed == 2
        assert "Warning" not in outcome.stderr
