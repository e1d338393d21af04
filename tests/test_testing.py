import logging
import math
from functools import partial

import pytest
import torch
from gymnasium.utils.env_checker import check_env

from rollstream import SyncDataCollector, seed_generator, testing


@pytest.mark.filterwarnings("ignore:.*(infinity|render)")
def test_counting_env():
    check_env(testing.CountingEnv((2, 5)))
    env = testing.CountingEnv(2, truncate=True)
    assert env.reset()[0].tolist() == [0, 0, 2]
    assert env.step(2)[1:] == (3.0, False, False, {"steps": 1})
    observation, *rest = env.step(1)
    assert (observation.tolist(), rest) == ([2, 3, 2], [2.0, False, True, {"steps": 2}])
    with pytest.raises(RuntimeError, match="outside an episode"):
        env.step(0)


def test_failing_env_fails_on_cue_and_once(tmp_path):
    env = testing.FailingEnv(where="reset", after=1, once=tmp_path / "failed")
    env.reset()
    with pytest.raises(RuntimeError, match="on cue in reset"):
        env.reset()
    env.reset()
    with pytest.raises(ValueError, match="how must be"):
        testing.FailingEnv("explode")


IDS = ("collector", "traj_ids")


@pytest.mark.parametrize(
    ("key", "index", "value", "message"),
    [
        ("observation", (0, 1), 9, "'observation' is not the previous row's"),
        (("next", "done"), (0, 0), True, "not 'terminated' or 'truncated'"),
        (IDS, (0, slice(3, 6)), 0, "goes on after it terminated"),
        (IDS, (1, slice(0, 3)), 0, "share"),
        (IDS, (0, slice(1, 3)), 99, "changes without"),
        (IDS, (0, 0), -1, "negative"),
    ],
)
def test_check_batch_finds_damage(key, index, value, message):
    env = partial(testing.CountingEnv, 3)
    with SyncDataCollector(env, num_envs=2, frames_per_batch=14) as collector:
        batch = collector.next()
    testing.check_batch(batch)
    with pytest.raises(AssertionError, match="missing"):
        testing.check_batch(batch.exclude("collector"))
    with pytest.raises(AssertionError, match="'time'"):
        testing.check_batch(batch.transpose(0, 1))
    batch[key][index] = value
    with pytest.raises(AssertionError, match=message):
        testing.check_batch(batch)


def test_devices_and_seeds():
    assert len(testing.get_available_devices()) == 1 + torch.cuda.device_count()
    assert testing.get_default_devices()[0] == torch.device("cpu")
    assert testing.generate_seeds(3, 3) == [3, seed_generator(3), seed_generator(seed_generator(3))]


def test_set_global_var_restores_even_after_an_error():
    tau = math.tau
    with pytest.raises(KeyError), testing.set_global_var(math, "tau", 6):
        assert math.tau == 6
        raise KeyError
    assert math.tau == tau


def test_capture_log_records():
    logger = logging.getLogger("mine")
    with testing.capture_log_records("mine", logging.INFO) as records:
        logger.debug("too quiet")
        logger.getChild("part").info("heard %d", 1)
    logger.error("too late")
    assert [record.getMessage() for record in records] == ["heard 1"]
    assert (logger.level, logger.handlers) == (logging.NOTSET, [])


def test_retry():
    @testing.retry(KeyError, tries=3)
    def work(errors):
        if errors:
            raise errors.pop()
        return "done"

    assert work([KeyError] * 2) == "done"
    with pytest.raises(KeyError):
        work([KeyError] * 3)
    with pytest.raises(ValueError):
        work([ValueError])


@pytest.mark.parametrize("name", ["HeterogeneousCountingEnv", "EnvWithDynamicSpec"])
def test_check_batch_reads_ragged_batches(name):
    from torchrl.testing import mocking_classes

    with SyncDataCollector(getattr(mocking_classes, name), frames_per_batch=9, seed=0) as collector:
        batch = collector.next()
    testing.check_batch(batch)
    batch[IDS] = -torch.ones(9, dtype=torch.long)
    with pytest.raises(AssertionError, match="negative"):
        testing.check_batch(batch)
