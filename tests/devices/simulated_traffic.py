"""What crosses to and from the simulated device, and who waits. Run by test_simulated.py."""

from collections import Counter

import pytest

from rollstream import SyncDataCollector
from rollstream.testing import CountingEnv
from tests.devices import simulator
from tests.devices.simulator import DEVICE
from tests.devices.support import Echo, Summing


def traffic(env, steps, **options):
    """What the second batch does. Episodes end in it."""
    with SyncDataCollector(env, Summing(), frames_per_batch=2 * steps, **options) as collector:
        simulator.sizes.clear()
        collector.next()
        simulator.log.clear()
        collector.next()
    return Counter(simulator.log)


def test_on_one_device_no_step_transfers_or_waits():
    short, long = (traffic(lambda: Echo(2), steps, device=DEVICE) for steps in (10, 40))
    assert short == long
    assert long["download"] == 3  # the reward and two flags, for the episode statistics
    assert (long["blocking"], long["synchronize"]) == (0, 1)


def test_no_cuda_sync_leaves_only_events():
    found = traffic(lambda: Echo(2), 10, device=DEVICE, no_cuda_sync=True)
    assert found.keys() == {"upload", "download", "event"}


@pytest.mark.parametrize("storing", ["cpu", DEVICE], ids=str)
def test_a_batch_that_is_stored_on_the_cpu_never_sits_on_the_device(storing):
    found = traffic(lambda: Echo(2, width=1000), 50, device=DEVICE, storing_device=storing)
    one_step = 2 * 1000 * 4
    assert max(simulator.sizes) == one_step * (1 if storing == "cpu" else 50)
    assert (found["blocking"], found["synchronize"]) == (0, 1)


def test_a_distant_policy_costs_one_upload_and_one_wait_a_step():
    found = traffic(lambda: CountingEnv(1000), 20, num_envs=2, policy_device=DEVICE)
    # The memory is stored, as "total" and under "next", but never sent back.
    assert found == {"upload": 20, "download": 4 * 20, "event": 20, "synchronize": 1}
