import copy
import errno
import random

import numpy as np
import pytest
import torch
from torch import nn

from rollstream import MultiSyncDataCollector, aSyncDataCollector
from rollstream.replay import (
    LazyTensorStorage,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rollstream.testing import CountingEnv, FailingEnv
from rollstream.training import (
    BatchSubSampler,
    ClearCudaCache,
    CountFramesLog,
    LogValidationReward,
    OptimizerHook,
    ReplayBufferTrainer,
    RewardNormalizer,
    TargetNetUpdaterHook,
    UpdateWeights,
    UTDRHook,
)
from rollstream.training.checkpoint.files import read_checkpoint
from tests.training.support import (
    Regression,
    Stamping,
    assert_same_weights,
    at_step,
    counting,
    dataset,
    fail,
    make,
    saved_steps,
    watch,
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run" / "trainer.pt"


def equipped(source, **options):
    """A trainer whose weights depend on every kind of state."""
    trainer = make(source, optim_steps_per_batch=2, seed=1, **options)
    buffer = TensorDictPrioritizedReplayBuffer(alpha=0.7, beta=0.5, storage=LazyTensorStorage(20))
    schedule = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 4, 0.5)
    for hook in (
        ReplayBufferTrainer(buffer, 12),
        BatchSubSampler(6),
        RewardNormalizer(0.9),
        TargetNetUpdaterHook(schedule),
        CountFramesLog(),
        UTDRHook(),
        ClearCudaCache(3),
    ):
        hook.register(trainer)

    def jitter(batch):
        noise = random.gauss(0, 1) + np.random.randn()
        return batch.set("observation", batch["observation"] + noise)

    trainer.register_op("process_optim_batch", jitter)
    return trainer


@pytest.mark.parametrize(("backend", "kind"), [("torch", list), ("memmap", iter)])
def test_a_resumed_offline_run_ends_exactly_as_an_unbroken_one(file, backend, kind):
    (whole := equipped(kind(dataset(7)))).train()
    options = {"save_trainer_file": file, "checkpoint_backend": backend}
    equipped(kind(dataset(7)), total_frames=24, **options).train()
    assert file.is_dir() == (backend == "memmap")
    resumed = equipped(kind(dataset(7))).load_from_file(file)
    assert (resumed.collected_frames, resumed.batches, resumed.optim_count) == (24, 3, 6)
    resumed.train()
    assert_same_weights(resumed.loss_module, whole.loss_module)
    assert resumed.metrics == whole.metrics
    assert resumed.modules["clear_cuda_cache"].count == 7


def test_a_source_with_a_state_is_restored_and_not_skipped(file):
    def build(**options):
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=4)
        buffer.extend(torch.cat(dataset()))
        return make(buffer, **options)

    torch.manual_seed(0)
    (whole := build(total_frames=20)).train()
    torch.manual_seed(0)
    build(total_frames=8, save_trainer_file=file).train()
    (resumed := build(total_frames=20).load_from_file(file)).train()
    assert_same_weights(resumed.loss_module, whole.loss_module)


@pytest.mark.parametrize("kind", [list, iter])
def test_a_stopped_offline_run_goes_on_when_trained_again(kind):
    trainer = make(kind(dataset()))
    at_step(trainer, 2, trainer.stop)
    seen = watch(trainer, "batch_process")
    trainer.train()
    trainer.train()
    assert torch.cat(seen)["observation"].equal(torch.cat(dataset())["observation"])


def test_resumed_workers_get_the_learners_weights_and_count_on(file):
    def build(**options):
        model = Regression()
        collector = counting(Stamping(model.net), MultiSyncDataCollector, num_workers=1)
        trainer = make(collector, model, init_random_frames=20, **options)
        UpdateWeights(update_weights_interval=2).register(trainer)
        return trainer, watch(trainer, "batch_process")

    first, before = build(total_frames=30, save_trainer_file=file)
    first.train()  # its last step's weights were never sent
    second, after = build(total_frames=50)
    second.load_from_file(file).train()
    assert after[0]["bias"].unique().item() == first.loss_module.net[2].bias.item()
    assert (after[1]["bias"] != after[0]["bias"]).all()  # the fourth batch ends with an update
    assert (second.optim_count, second.collector.stats()["frames"]) == (4, 50)
    assert after[0]["collector", "traj_ids"].min() > before[-1]["collector", "traj_ids"].max()


def test_background_collection_resumes(file):
    def run(frames):
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(99), batch_size=4)
        collector = counting(kind=aSyncDataCollector, replay_buffer=buffer, total_frames=frames)
        trainer = make(collector, async_collection=True, save_trainer_file=file)
        ReplayBufferTrainer(buffer).register(trainer)
        if file.exists():
            trainer.load_from_file(file)
        trainer.train()
        return trainer.collected_frames, buffer[:]["collector", "traj_ids"].tolist()

    (_, first), (frames, both) = run(30), run(70)
    assert (frames, len(both), both[:30]) == (70, 70, first)


def test_a_finished_run_resumes_to_nothing(file):
    make(total_frames=16, save_trainer_file=file).train()
    (trainer := make(total_frames=16).load_from_file(file)).train()
    assert (trainer.optim_count, trainer.finished) == (2, True)


def test_the_envs_are_asked_for_their_state_before_they_are_closed(file):
    class Remembering(CountingEnv):
        def state_dict(self):
            return {"steps": int(self._state[0])}

        def load_state_dict(self, state):
            raise NotImplementedError

    trainer = make(counting(env=lambda: Remembering(99)), save_trainer_file=file)
    at_step(trainer, 2, fail)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert read_checkpoint(file)["collector"]["env_state_dict"] == {"steps": 20}


def test_parameters_are_saved_when_the_loss_is_only_a_function(file):
    def build(width=4):
        model = Regression(width)
        return model, make(model=model, loss_module=model.forward, save_trainer_file=file)

    (first, trainer), (second, other) = build(), build()
    trainer.train()
    other.load_from_file(file)
    assert_same_weights(first, second)
    with pytest.raises(ValueError, match="parameters have the shapes"):
        build(5)[1].load_from_file(file)


def test_a_lazy_model_is_saved_and_loaded(file):
    def build():
        model = Regression()
        model.net[0] = nn.LazyLinear(4)
        return make(model=model, save_trainer_file=file)

    (first := build()).train()
    assert_same_weights(build().load_from_file(file).loss_module, first.loss_module)


@pytest.mark.parametrize(
    ("unit", "interval", "expected"),
    [("frames", 20, [6, 10, 16, 18]), ("optim_steps", 5, [6, 10, 16, 18]), ("frames", None, [18])],
)
def test_saves_keep_their_rhythm_across_a_resume(file, monkeypatch, unit, interval, expected):
    def build(**more):
        options = {"save_trainer_interval": interval, "save_interval_unit": unit, **more}
        return make(dataset(9), save_trainer_file=file, num_epochs=2, **options)

    build(total_frames=8).train()
    trainer, saves = build().load_from_file(file), []
    monkeypatch.setattr(
        "rollstream.training.checkpoint.saver.write_checkpoint",
        lambda state, *_: saves.append(state["counters"]["optim_count"]),
    )
    trainer.train()
    assert saves == expected


def test_saving_by_name_and_by_force(file, monkeypatch):
    monkeypatch.setenv("CKPT_BACKEND", "memmap")
    trainer = make(save_trainer_file=file)
    assert trainer.save_trainer() is None
    assert trainer.save_trainer(force_save=True) == file
    at_step(trainer, 2, lambda: trainer.save_trainer(name="half"))
    trainer.train()
    assert trainer.checkpoint_path("half") == file.with_name("trainer.half.pt")
    assert (saved_steps(trainer, "half"), saved_steps(trainer), file.is_dir()) == (2, 4, True)
    with pytest.raises(ValueError, match="name is letters"):
        trainer.save_trainer(name="../x")
    with pytest.raises(ValueError, match="Give save_trainer_file"):
        make().save_trainer(force_save=True)
    monkeypatch.setenv("CKPT_BACKEND", "zip")
    with pytest.raises(ValueError, match="CKPT_BACKEND"):
        make(save_trainer_file=file)


def test_a_run_resumed_after_a_kill_knows_of_the_best(file):
    trainer, known = make(save_trainer_file=file), []
    at_step(trainer, 2, lambda: trainer.report_evaluation(7))
    at_step(trainer, 3, lambda: known.append(make().load_from_file(file).best_return))
    trainer.train()
    assert known == [7]


def test_the_best_is_kept_across_a_resume(file):
    def run(batches):
        trainer = make(dataset(batches), save_trainer_file=file)

        def policy(step):  # an episode's return is 5 * (action + 1)
            return step.set("action", torch.tensor([[0, 1, 0, 0, 1, 2, 0][trainer.batches - 1]]))

        hook = LogValidationReward(
            environment=CountingEnv, policy_exploration=policy, record_interval=1, record_episodes=1
        )
        hook.register(trainer)
        if file.exists():
            trainer.load_from_file(file)
        trainer.train()
        return saved_steps(trainer, "best"), trainer.best_return, hook.latest.mean_return

    assert [run(3), run(5), run(5), run(7)] == [(2, 10, 5), (2, 10, 10), (2, 10, 10), (6, 15, 5)]


@pytest.mark.parametrize("stage", ["batch_process", "post_loss", "backward", "post_optim"])
def test_an_error_outside_the_step_saves_and_is_raised(file, stage):
    trainer = make(save_trainer_file=file)
    at_step(trainer, 2, fail, stage)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    resumed = make().load_from_file(file)
    assert resumed.optim_count == 2
    assert_same_weights(resumed.loss_module, trainer.loss_module)


def test_an_env_that_fails_costs_no_progress(file):
    trainer = make(counting(env=lambda: FailingEnv(after=25)), save_trainer_file=file)
    with pytest.raises(RuntimeError, match="failed on cue"):
        trainer.train()
    (resumed := make(counting(), total_frames=40).load_from_file(file)).train()
    assert resumed.optim_count == resumed.collector.stats()["batches"] == 4


def test_half_a_step_does_not_replace_a_checkpoint(file):
    trainer = make(save_trainer_file=file, save_trainer_interval=16)
    at_step(trainer, 3, fail, "optimizer")  # after the first optimiser has stepped
    with pytest.warns(RuntimeWarning, match="cut short"), pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (saved_steps(trainer), saved_steps(trainer, "failed")) == (2, 3)


def test_weights_that_are_not_finite_replace_no_checkpoint(file):
    batches = dataset()
    batches[2]["next", "reward"][0] = torch.nan
    trainer = make(batches, save_trainer_file=file, save_trainer_interval=8)
    trainer.register_op("post_steps", lambda: trainer.report_evaluation(trainer.batches))
    with pytest.warns(RuntimeWarning, match="not finite"):
        with pytest.raises(ValueError, match=r"step 3 .* batch's \('next', 'reward'\).* 'loss'"):
            trainer.train()
    assert [saved_steps(trainer, name) for name in (None, "best", "failed")] == [2, 2, 2]
    assert_same_weights(make().load_from_file(file).loss_module, trainer.loss_module)


def test_a_second_trainer_on_one_path_is_refused(file):
    def intrude():
        (link := file.with_name("link")).symlink_to(file)
        other = make(save_trainer_file=link)
        for attempt in (other.train, lambda: other.save_trainer(force_save=True)):
            with pytest.raises(ValueError, match=r"Another trainer is saving to .*link"):
                attempt()
        assert (other.batches, file.exists()) == (0, False)
        link.unlink()

    at_step(trainer := make(save_trainer_file=file), 2, intrude)
    trainer.train()
    assert saved_steps(trainer) == 4
    assert list(file.parent.iterdir()) == [file]


def test_a_run_that_fails_at_once_leaves_an_earlier_checkpoint(file):
    make(save_trainer_file=file).train()
    trainer = make(save_trainer_file=file)
    trainer.register_op("setup", fail)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert saved_steps(trainer) == 4


def test_a_failing_save_hides_no_error_and_is_one_otherwise(file, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr("rollstream.training.checkpoint.saver.write_checkpoint", full)
    trainer = make(save_trainer_file=file)
    at_step(trainer, 2, fail)
    with pytest.warns(RuntimeWarning, match="full"), pytest.raises(ZeroDivisionError):
        trainer.train()
    with pytest.raises(OSError, match="full"):
        make(save_trainer_file=file).train()


def test_what_could_never_be_saved_fails_before_the_first_batch(file):
    trainer = make(save_trainer_file=file)
    trainer.optimizer.param_groups[0]["note"] = object()
    with pytest.raises(TypeError, match="note"):
        trainer.train()
    file.touch()
    with pytest.raises(OSError, match="trainer"):
        (other := make(save_trainer_file=file / "x")).train()
    assert trainer.batches == other.batches == 0


def with_replay(size=20, source=None, model=None, sgd=False, **options):
    trainer = make(source or counting(), model or Regression(), optimizer=None, **options)
    optimizer = torch.optim.SGD if sgd else torch.optim.Adam
    OptimizerHook(optimizer(trainer.loss_module.parameters(), 0.1)).register(trainer)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(size), batch_size=4)
    ReplayBufferTrainer(buffer).register(trainer)
    return trainer


def with_extra_hook():
    CountFramesLog().register(trainer := with_replay())
    return trainer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(counting()), "holds 'replay_buffer', which is not registered"),
        (with_extra_hook, "lacks 'count_frames_log'"),
        (lambda: with_replay(model=Regression(5)), "(?s)'loss_module'.*size mismatch"),
        (lambda: with_replay(sgd=True), "saved from Adam, and this is SGD"),
        (lambda: with_replay(30), "'replay_buffer'.*max_size"),
        (lambda: with_replay(source=counting(num_envs=2)), "num_envs"),
        (lambda: with_replay(source=dataset()), "collector's state"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(file, build, message):
    def snapshot():
        state = copy.deepcopy(trainer.state_dict())
        return repr(state), state["modules"]["loss_module"], torch.get_rng_state()

    with_replay(total_frames=20, save_trainer_file=file).train()
    trainer = build()
    before = snapshot()
    with pytest.raises(ValueError, match=message):
        trainer.load_from_file(file)
    after = snapshot()
    assert after[0] == before[0]
    torch.testing.assert_close(after[1:], before[1:], rtol=0, atol=0)


def test_other_states_are_refused():
    trainer = make()
    state = trainer.state_dict()
    with pytest.raises(ValueError, match="Upgrade rollstream"):
        trainer.load_state_dict({**state, "format_version": 2})
    with pytest.raises(ValueError, match="not a rollstream trainer's state"):
        trainer.load_state_dict(trainer.loss_module.state_dict())
    for key in state.keys() - {"format_version"}:
        with pytest.raises(ValueError, match=r"state|does not fit"):
            trainer.load_state_dict({name: state[name] for name in state if name != key})
