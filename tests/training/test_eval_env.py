"""Trainers on envs that may exist only once: each really binds its own loopback port."""

import os
import signal
from functools import partial

import gymnasium
import pytest
import torch

from rollstream.training import PPOTrainer, SACTrainer, load_policy
from tests.support.ports import PortEnv, free_ports

BOTH = pytest.mark.parametrize(
    "kind", [PPOTrainer, pytest.param(SACTrainer, marks=pytest.mark.exhaustive)]
)


@pytest.fixture
def ports():
    with free_ports(5) as found:
        yield found


@pytest.fixture
def log(tmp_path):
    return tmp_path / "built"


def built(log):
    return [int(line) for line in log.read_text().split()]


def small(kind, env, workers=2, collector_options=(), **options):
    own = dict(num_epochs=1) if kind is PPOTrainer else dict(init_random_frames=0)
    sizes = dict(total_frames=16, frames_per_batch=8, batch_size=8, hidden_sizes=[4])
    collector = {"num_workers": workers, **dict(collector_options)}
    options = {**own, **sizes, **options}
    return kind(env, progress_bar=False, collector_options=collector, seed=0, **options)


@BOTH
@pytest.mark.parametrize(
    "inference", ["workers", pytest.param("central", marks=pytest.mark.exhaustive)]
)
def test_with_env_index_evaluation_takes_the_next_index(kind, inference, ports, log):
    options = dict(num_envs=4, collector_options={"inference": inference})
    trainer = small(kind, lambda env_index: PortEnv(ports[env_index], log), **options)
    trainer.train()
    assert trainer.latest_return == PortEnv.LENGTH * ports[4]
    assert [built(log).count(port) for port in ports[:4]] == [1] * 4


@BOTH
@pytest.mark.parametrize("evaluation", ["factory", "instance", "none", "unasked"])
def test_a_list_is_built_once(kind, evaluation, ports, log, tmp_path):
    envs = [partial(PortEnv, port, log) for port in ports[:4]]
    build = partial(small, kind, envs, save_trainer_file=tmp_path / "run.pt")
    if evaluation == "unasked":
        with pytest.warns(UserWarning, match="none is left.*eval_env.*eval_episodes=0") as caught:
            trainer = build()
        assert caught[0].filename == __file__
    elif evaluation == "none":
        trainer = build(eval_episodes=0)
    else:
        spare = partial(PortEnv, ports[4]) if evaluation == "factory" else PortEnv(ports[4])
        trainer = build(eval_env=spare)
    trainer.train()
    if evaluation == "instance":
        assert spare.reset()[0][0] == ports[4]
        spare.close()
    evaluates = evaluation in ("factory", "instance")
    assert sorted(built(log)) == sorted(ports[:4])
    assert trainer.best_return == (PortEnv.LENGTH * ports[4] if evaluates else None)
    assert (tmp_path / "run.best.pt").exists() == evaluates


def test_keywords_of_training_do_not_reach_eval_env_and_a_restart_keeps_its_port(ports, log):
    options = {"create_env_kwargs": {"port": ports[0], "log": log}, "max_restarts": 1}
    trainer = small(PPOTrainer, PortEnv, 1, options, num_envs=1, eval_env=lambda: PortEnv(ports[1]))
    os.kill(trainer.collector.worker_pids[0], signal.SIGKILL)
    with pytest.warns(RuntimeWarning):
        trainer.train()
    assert built(log) == [ports[0]] * 2
    assert trainer.latest_return == PortEnv.LENGTH * ports[1]


def normalised():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


def test_evaluation_changes_no_weight_and_can_be_switched_on_resuming(tmp_path):
    runs = {}
    for episodes in (0, 1):
        file = tmp_path / f"{episodes}.pt"
        options = dict(num_envs=2, eval_episodes=episodes, save_trainer_file=file)
        runs[episodes] = trainer = small(PPOTrainer, normalised, 1, **options)
        trainer.train()
    torch.testing.assert_close(*(run.loss_module.state_dict() for run in runs.values()))
    policies = runs[0].policy, runs[1].policy, load_policy(tmp_path / "0.pt")
    means = [policy.apply_env_statistics(normalised()).obs_rms.mean.tolist() for policy in policies]
    assert means[0] == means[1] == means[2] != [0] * 4
    for episodes in (0, 1):
        trainer = small(
            PPOTrainer, normalised, 1, num_envs=2, total_frames=24, eval_episodes=episodes
        )
        trainer.load_from_file(tmp_path / f"{1 - episodes}.pt").train()
        assert trainer.batches == 3
        assert trainer.best_return is not None


def test_what_would_stop_an_evaluation_is_refused_at_the_start(ports):
    one, indexed = partial(PortEnv, ports[0]), lambda env_index: PortEnv(ports[:1][env_index])
    for env, options, message in [
        ([one], {}, "beside those for training: OSError.*eval_env.*eval_episodes=0"),
        (one, {"eval_env": one}, "cannot be built beside"),
        (indexed, {}, "with env_index=1, cannot be built.*IndexError"),
        (one, {"eval_env": "Pendulum-v1"}, "unlike those for training"),
        (one, {"eval_env": "Pendlum-v1"}, r"No env has the id 'Pendlum-v1' \(eval_env\)"),
        (one, {"eval_env": [one]}, "eval_env must be a Gymnasium id"),
        (one, {"eval_env": one, "eval_episodes": 0}, "eval_env has no effect"),
        (one, {"eval_interval": 5, "eval_episodes": 0}, "eval_interval has no effect"),
        (one, {"hidden_sizes": [0], "eval_episodes": 0}, "hidden_sizes must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            small(PPOTrainer, env, 1, num_envs=1, **options)
