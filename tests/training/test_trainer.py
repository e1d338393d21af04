import copy
import warnings

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from rollstream import MultiSyncDataCollector, aSyncDataCollector
from rollstream.replay import LazyTensorStorage, TensorDictReplayBuffer
from rollstream.testing import FailingEnv
from rollstream.training import (
    CountFramesLog,
    MiniBatches,
    ReplayBufferTrainer,
    TrainerHookBase,
    UpdateWeights,
)
from tests.training.support import (
    Memory,
    Regression,
    Stamping,
    assert_same_weights,
    at_step,
    counting,
    dataset,
    fail,
    make,
    watch,
)


def is_shut_down(collector):
    with pytest.raises(RuntimeError, match="shut down"):
        collector.reset()
    return True


@pytest.mark.parametrize("by_norm", [True, False])
def test_it_learns_what_a_plain_loop_learns(by_norm):
    trainer = make(optim_steps_per_batch=2, num_epochs=3, clip_norm=0.1, clip_grad_norm=by_norm)
    model = copy.deepcopy(trainer.loss_module)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    clip = nn.utils.clip_grad_norm_ if by_norm else nn.utils.clip_grad_value_
    for batch in dataset():
        losses, norms = [], []
        for _ in range(6):
            optimizer.zero_grad()
            (loss := model(batch)["loss"]).backward()
            losses.append(loss.item())
            norms.append(torch.cat([p.grad.ravel() for p in model.parameters()]).norm().item())
            clip(model.parameters(), 0.1)
            optimizer.step()
    trainer.train()
    assert_same_weights(trainer.loss_module, model)
    assert (trainer.collected_frames, trainer.batches, trainer.optim_count) == (32, 4, 24)
    assert trainer.metrics == pytest.approx(
        {"loss": sum(losses) / 6, "grad_norm_0": sum(norms) / 6}
    )


def test_stages_run_in_order():
    trainer, calls = make(dataset(1)), []
    stages = ["setup", "batch_process", "pre_steps_log", "pre_optim_steps", "minibatches"]
    stages += ["process_optim_batch", "post_loss", "backward", "optimizer", "post_optim"]
    stages += ["post_optim_log", "post_steps", "post_steps_log", "shutdown"]
    for stage in reversed(stages):

        def op(*args, stage=stage):
            calls.append(stage)
            return args if stage == "minibatches" else None

        trainer.register_op(stage, op)
    trainer.train()
    assert calls == stages


def test_lower_priorities_run_first_and_equal_ones_as_registered():
    trainer, calls = make(dataset(1)), []

    class Note(TrainerHookBase):
        stage, priority = "post_steps", 5

        def __call__(self):
            calls.append(self.name)

    Note().register(trainer)
    Note().register(trainer)
    trainer.register_op("post_steps", lambda: calls.append("op"))
    (early := Note()).register(trainer, "early", priority=-1)
    with pytest.raises(ValueError, match="'early' is taken"):
        Note().register(trainer, "early")
    with pytest.raises(ValueError, match="registered already"):
        early.register(trainer)
    with pytest.raises(ValueError, match=r"no stage 'post_step'.*post_steps"):
        trainer.register_op("post_step", print)
    trainer.train()
    assert calls == ["early", "op", "Note", "Note_1"]


def test_a_hook_replaces_the_batch_but_not_the_count():
    trainer = make(frame_skip=3)
    trainer.register_op("batch_process", lambda batch: batch[:2])
    seen = watch(trainer, "post_loss")
    trainer.train()
    assert [len(batch) for batch in seen] == [2] * 4
    assert trainer.collected_frames == 96


def test_padding_is_not_counted():
    trainer = make(
        counting(trajs_per_batch=2, create_env_kwargs={"length": (2, 9)}), total_frames=30
    )
    seen = watch(trainer, "batch_process")
    trainer.train()
    real = sum(int(batch["collector", "mask"].sum()) for batch in seen)
    assert trainer.collected_frames == real < sum(batch.numel() for batch in seen)


@pytest.mark.parametrize(
    ("collector", "options", "steps"),
    [(30, {}, 3), (30, {"frame_skip": 4}, 3), (0, {"init_random_frames": 35}, 2)],
)
def test_nothing_is_optimised_during_the_warm_up(collector, options, steps):
    trainer = make(counting(init_random_frames=collector, total_frames=50), **options)
    trainer.train()
    assert (trainer.batches, trainer.optim_count) == (5, steps)


def test_total_frames_ends_an_endless_collector_and_shuts_it_down():
    trainer = make(counting(), total_frames=25)
    trainer.train()
    assert trainer.collected_frames == 30
    assert trainer.finished
    assert is_shut_down(trainer.collector)


def test_a_hook_stops_the_run_in_mid_batch():
    trainer = make(counting(), optim_steps_per_batch=5)
    at_step(trainer, 7, trainer.stop)
    after = watch(trainer, "post_steps_log")
    trainer.train()
    assert (trainer.optim_count, len(after), trainer.finished) == (7, 2, True)


def test_stop_iteration_from_a_sampler_ends_the_steps_of_that_batch():
    trainer = make(optim_steps_per_batch=5, num_epochs=2)
    trainer.register_op(
        "process_optim_batch",
        lambda batch: next(iter([batch] * (trainer.optim_count < 3 * trainer.batches))),
    )
    trainer.train()
    assert trainer.optim_count == 12


@pytest.mark.parametrize("stage", ["setup", "batch_process", "post_optim", "shutdown"])
def test_a_failing_hook_leaves_nothing_open(stage):
    trainer, ended = make(counting(total_frames=20), logger=Memory()), []
    trainer.register_op(stage, lambda *_: fail())
    trainer.register_op("shutdown", lambda: ended.append(1))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert is_shut_down(trainer.collector)
    assert (trainer.logger.closed, ended, trainer.finished) == (1, [1], False)


def test_a_later_failure_does_not_hide_the_first():
    trainer = make(counting(env=lambda: FailingEnv(where="close")))
    at_step(trainer, 1, fail)
    trainer.register_op("shutdown", lambda: [][0])
    with warnings.catch_warnings(), pytest.raises(ZeroDivisionError):
        warnings.simplefilter("error")
        trainer.train()


@pytest.mark.parametrize("interval", [1, 2])
def test_workers_act_with_the_weights_of_the_last_update(interval):
    model = Regression()
    collector = counting(Stamping(model.net), MultiSyncDataCollector, num_workers=1)
    trainer, biases = make(collector, model, total_frames=50), [model.net[2].bias.item()]
    UpdateWeights(collector, interval).register(trainer)
    trainer.register_op("post_steps", lambda: biases.append(model.net[2].bias.item()))
    seen = watch(trainer, "batch_process")
    trainer.train()
    acted = [batch["bias"].unique().item() for batch in seen]
    assert acted == [biases[n - n % interval] for n in range(5)]
    assert len(set(biases)) == 6


def test_a_policy_factory_gets_the_weights_before_the_first_batch():
    model = Regression()
    collector = counting(policy_factory=lambda: Stamping(Regression().net), total_frames=10)
    trainer, bias = make(collector, model), model.net[2].bias.item()
    UpdateWeights(policy_weights_getter=lambda: Stamping(model.net)).register(trainer)
    seen = watch(trainer, "batch_process")
    trainer.train()
    assert seen[0]["bias"].unique().item() == bias


@pytest.mark.parametrize("mode", ["iterated", "started", "async_collection"])
def test_a_collector_that_fills_the_buffer_itself(mode):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=6)
    collector = counting(
        kind=aSyncDataCollector, replay_buffer=buffer, total_frames=60, init_random_frames=30
    )
    trainer, sizes = make(collector, async_collection=mode == "async_collection"), []
    ReplayBufferTrainer(buffer).register(trainer)
    CountFramesLog().register(trainer)
    trainer.register_op("post_loss", lambda batch: sizes.append(len(batch)))
    trainer.register_op("pre_optim_steps", lambda: trainer.collected_frames >= 30 or fail())
    if mode == "started":
        collector.start()
    trainer.train()
    assert trainer.collected_frames == trainer.metrics["n_frames"] == len(buffer) == 60
    assert set(sizes) == {6}
    assert mode != "iterated" or trainer.optim_count == 4


def test_a_fault_in_the_background_is_raised():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=6)
    collector = counting(
        kind=aSyncDataCollector, env=lambda: FailingEnv(after=25), replay_buffer=buffer
    )
    trainer = make(collector, async_collection=True)
    ReplayBufferTrainer(buffer).register(trainer)
    with pytest.raises(RuntimeError, match="failed on cue"):
        trainer.train()


def test_a_data_loader_of_tuples_is_a_source():
    net, rows = nn.Linear(1, 1), torch.linspace(-1, 1, 20)[:, None]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, 2 * rows), 20)
    trainer = make(
        loader,
        loss_module=lambda pair: {"loss": (net(pair[0]) - pair[1]).square().mean()},
        optimizer=torch.optim.SGD(net.parameters(), 0.5),
        num_epochs=40,
    )
    trainer.train()
    assert trainer.collected_frames == 20
    assert net.weight.item() == pytest.approx(2, abs=1e-3)


def test_a_torchrl_loss_learns_and_resumes(tmp_path):
    from torchrl.modules import QValueActor
    from torchrl.objectives import DQNLoss, HardUpdate

    from rollstream.training import TargetNetUpdaterHook

    def build():
        actor = QValueActor(
            TensorDictModule(nn.Linear(3, 3), ["observation"], ["action_value"]),
            action_space="categorical",
        )
        loss = DQNLoss(actor, action_space="categorical")
        trainer = make(counting(), loss, total_frames=40, save_trainer_file=tmp_path / "x")
        MiniBatches(5).register(trainer)
        TargetNetUpdaterHook(HardUpdate(loss, value_network_update_interval=5)).register(trainer)
        return trainer

    first, second = build(), build()
    before = copy.deepcopy(first.loss_module.target_value_network_params.to_tensordict())
    first.train()
    targets = first.loss_module.target_value_network_params.to_tensordict()
    assert (targets != before).any()
    second.load_from_file(tmp_path / "x")
    optimised = [trainer.optimizer.param_groups[0]["params"] for trainer in (first, second)]
    torch.testing.assert_close(*optimised, rtol=0, atol=0)
    assert [*map(id, optimised[1])] == [*map(id, second.loss_module.parameters())]
    assert (second.loss_module.target_value_network_params.to_tensordict() == targets).all()
    assert second.modules["target_net_updater"].target_params_updater.counter == 8 % 5
    second.collector.shutdown()


@pytest.mark.parametrize("fills", [False, True])
def test_torchrls_collector_and_buffer_serve_too(fills):
    from torchrl import data
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv

    buffer = data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(50), batch_size=4)
    options = {"init_random_frames": 20, "replay_buffer": buffer if fills else None}
    collector = Collector(GymEnv("Pendulum-v1"), frames_per_batch=10, total_frames=40, **options)
    trainer = make(collector)
    ReplayBufferTrainer(buffer).register(trainer)
    trainer.train()
    assert (trainer.collected_frames, trainer.optim_count, len(buffer)) == (40, 3, 40)
    assert collector.closed


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: x.mean(), "must return a dict"),
        (lambda x: {"error": x.mean()}, "No name starts with 'loss'"),
        (lambda x: {"loss": x}, "one number"),
        (lambda x: {"loss": x.mean().detach()}, "has a gradient"),
        (lambda x: {"loss": nn.Linear(1, 1)(x.detach()).mean()}, "None of optimizer 0's"),
    ],
)
def test_a_loss_that_cannot_be_learnt_from_is_refused(loss, message):
    model = Regression()
    trainer = make(model=model, loss_module=lambda batch: loss(model.net(batch["observation"])))
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.train()


@pytest.mark.parametrize(
    "options",
    [
        {"total_frames": 0},
        {"num_epochs": 0},
        {"optim_steps_per_batch": None},
        {"frame_skip": 1.5},
        {"clip_norm": -1},
        {"logger": [Memory()]},
        {"async_collection": True},
        {"save_interval_unit": "updates"},
        {"checkpoint_backend": "zip"},
        {"optimizer": "adam"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        make(**options)


def test_set_ups_that_cannot_work_say_why():
    with pytest.raises(TypeError, match="single batch in a list"):
        make(TensorDict(batch_size=[3]))
    with pytest.raises(ValueError, match="Nothing would learn"):
        make(optimizer=None).train()
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100))
    with pytest.raises(RuntimeError, match="Register a ReplayBufferTrainer"):
        make(counting(replay_buffer=buffer)).train()


def test_a_seed_repeats_a_run():
    def run(seed):
        trainer = make(counting(seed=None), seed=seed, total_frames=30)
        MiniBatches(4).register(trainer)
        trainer.train()
        return trainer.metrics["loss"]

    assert run(1) == run(1) != run(2)
