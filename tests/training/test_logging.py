import io
import re
import warnings

import pytest
import torch
from tensordict import TensorDict
from torch import nn

from rollstream import aSyncDataCollector, evaluate
from rollstream.loggers import ConsoleLogger, Histogram, Hyperparameters, Image, Scalars, Video
from rollstream.replay import ListStorage, TensorDictReplayBuffer
from rollstream.testing import CountingEnv
from rollstream.training import (
    LogDistributions,
    LogHistograms,
    LogScalar,
    LogTiming,
    LogValidationReward,
    MiniBatches,
    ReplayBufferTrainer,
    UpdateWeights,
    UTDRHook,
)
from tests.training.support import (
    Memory,
    Regression,
    Stamping,
    at_step,
    counting,
    dataset,
    fail,
    make,
    watch,
)


class Fixed(nn.Module):
    """With `CountingEnv`, an episode's return is `5 * (action + 1)`."""

    action = 0

    def forward(self, observation):
        return torch.full((len(observation),), self.action)


def test_records_come_first_at_intervals_and_last():
    trainer = make(counting(total_frames=80), logger=Memory(), log_interval=30, num_epochs=2)
    seen = watch(trainer, "batch_process")
    trainer.train()
    records = trainer.logger.records
    assert [record[1:] for record in records] == [(2, 10), (6, 30), (12, 60), (16, 80)]
    returns = torch.cat(seen)["next", "reward"].reshape(-1, 5).sum(1).split([2, 4, 6, 4])
    for record, expected in zip(records, returns, strict=True):
        assert record.values["episode/return"] == pytest.approx(expected.mean().item())
        assert record.values["collector/restarts"] == 0
        assert record.values["collector/frames_per_second"] >= 0
        assert {"loss", "grad_norm_0", "collector/wait_seconds"} <= record.values.keys()
    assert records[-1].values["loss"] == trainer.metrics["loss"]
    assert trainer.metrics["episode/recent_return"] == pytest.approx(torch.cat(returns).mean())
    assert trainer.logger.closed == 1


def test_policy_lag_is_logged():
    model = Regression()
    collector = counting(
        Stamping(model.net), aSyncDataCollector, total_frames=40, track_policy_version=True
    )
    trainer = make(collector, model, logger=Memory(), log_interval=0)
    UpdateWeights().register(trainer)
    seen = watch(trainer, "batch_process")
    trainer.train()
    lags = [n - batch["next", "policy_version"][0].item() for n, batch in enumerate(seen)]
    assert [record.values["collector/policy_lag"] for record in trainer.logger.records] == lags
    assert max(lags) == 1


@pytest.mark.parametrize("fills_buffer", [False, True])
def test_policy_lag_needs_no_versions_in_the_batch(fills_buffer):
    model, buffer = Regression(), TensorDictReplayBuffer(batch_size=4, storage=ListStorage(50))
    options = {"total_frames": 40, "replay_buffer": buffer if fills_buffer else None}
    collector = counting(Stamping(model.net), aSyncDataCollector, **options)
    trainer = make(collector, model, logger=Memory(), log_interval=0)
    ReplayBufferTrainer(buffer).register(trainer)
    trainer.register_op("post_steps", UpdateWeights())
    trainer.train()
    lags = [record.values["collector/policy_lag"] for record in trainer.logger.records]
    assert lags == [0, 1, 1, 1]


def test_offline_records_have_no_env_step_and_average_the_steps_of_a_batch():
    trainer = make(logger=Memory(), log_interval=0, optim_steps_per_batch=2)
    trainer.register_op("post_optim_log", lambda _: {"g": Scalars({"step": trainer.optim_count})})
    trainer.train()
    assert [record[1:] for record in trainer.logger.records] == [(n, None) for n in (2, 4, 6, 8)]
    assert [record.values["g/step"] for record in trainer.logger.records] == [1.5, 3.5, 5.5, 7.5]


def test_no_tensor_is_read_until_a_record_is_due(monkeypatch):
    def count(batches):
        model, calls, item = Regression(), [], torch.Tensor.item
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = make(dataset(batches), model, optimizer=optimizer, logger=Memory(), clip_norm=1)
        MiniBatches(2).register(trainer)
        LogScalar().register(trainer)
        with monkeypatch.context() as patch:
            for name in ("item", "__float__"):
                patch.setattr(torch.Tensor, name, lambda self: calls.append(1) or item(self))
            trainer.train()
        return len(calls)

    assert count(2) == count(20) > 0


def test_a_failing_logger_warns_once_and_the_run_goes_on():
    class Broken(Memory):
        log = close = lambda *args, **kwargs: fail()

    trainer = make(logger=Broken(), log_interval=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train()
    assert [str(each.message)[:13] for each in caught] == ["Broken failed"]
    assert trainer.optim_count == 4


@pytest.mark.parametrize(("result", "message"), [({"x": torch.ones(2)}, "Histogram"), (3, "dict")])
def test_a_metric_that_cannot_be_logged_is_an_error(result, message):
    trainer = make()
    trainer.register_op("pre_steps_log", lambda batch: result)
    with pytest.raises(TypeError, match=message):
        trainer.train()


def test_histograms_and_plots_come_with_records():
    trainer = make(counting(total_frames=40), logger=Memory(), log_interval=40)
    LogHistograms().register(trainer)
    LogDistributions().register(trainer)
    trainer.train()
    weight, logger = trainer.loss_module.net[0].weight, trainer.logger
    for name, expected in (("parameters", weight), ("gradients", weight.grad)):
        first, last = logger.having(f"{name}/net.0.weight")
        assert (first.env_step, last.env_step) == (10, 40)
        histogram = last.values[f"{name}/net.0.weight"]
        assert isinstance(histogram, Histogram)
        assert histogram.values.tolist() == expected.ravel().tolist()
    plots = [record.values["distributions"] for record in logger.having("distributions")]
    assert [type(plot) for plot in plots] == [Image, Image]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [2, 2]), ({"percall": False}, [2, 8]), ({"percall": False, "erase": True}, [2, 6])],
)
def test_timing(monkeypatch, options, expected):
    trainer = make(logger=Memory(), log_interval=32, num_epochs=2)
    monkeypatch.setattr("rollstream.training.reporter.perf_counter", lambda: trainer.optim_count)
    LogTiming("t", **options).register(trainer)
    trainer.train()
    assert [record.values["t/optim_steps"] for record in trainer.logger.records] == expected
    assert trainer.metrics["t/collect"] == 0


@pytest.mark.parametrize(
    ("interval", "unit", "steps"), [(2, "batches", [1, 3, 5, 6]), (24, "frames", [3, 6])]
)
def test_each_evaluation_is_logged_at_its_own_step(interval, unit, steps):
    trainer, policy = make(dataset(6), logger=Memory(), frame_skip=1), Fixed()
    trainer.register_op("post_optim", lambda: setattr(policy, "action", trainer.optim_count % 3))
    LogValidationReward(
        environment=CountingEnv,
        policy_exploration=policy,
        record_interval=interval,
        interval_unit=unit,
        record_episodes=2,
        frame_skip=2,
    ).register(trainer)
    trainer.train()
    records = trainer.logger.having("total_r_evaluation")
    assert [record.iteration for record in records] == steps
    for values, step, _ in records:
        assert values["total_r_evaluation"] == 5 * (step % 3 + 1)
        assert values["r_evaluation"] == (step % 3 + 1) / 2
        assert values["length_evaluation"] == 5
    assert (trainer.latest_return, trainer.best_return) == (5, max(5 * (n % 3 + 1) for n in steps))


class Filmable(CountingEnv):
    render_mode = "rgb_array"

    def render(self):
        return torch.full((2, 2, 3), int(self._state[0]) % 256, dtype=torch.uint8).numpy()


def recorder(environment, **options):
    options = {"policy_exploration": None, "record_interval": 9, "record_episodes": 1, **options}
    return LogValidationReward(environment=environment, **options)


def test_a_long_episode_is_scored_whole_and_filmed_in_part():
    trainer = make(dataset(1), logger=Memory())
    recorder(lambda: Filmable(length=1100), video=True).register(trainer)
    trainer.train()
    values = trainer.logger.having("video_evaluation")[0].values
    assert (values["length_evaluation"], len(values["video_evaluation"].frames)) == (1100, 1001)


def test_an_env_that_cannot_be_filmed_fails_before_the_first_batch():
    trainer = make(logger=Memory())
    recorder(CountingEnv, video=True).register(trainer)
    with pytest.raises(ValueError, match="render_mode"):
        trainer.train()
    assert trainer.batches == 0


def test_a_hook_may_be_registered_as_a_function():
    trainer = make(clip_norm=float("inf"))
    trainer.register_op("post_steps_log", recorder(CountingEnv, policy_exploration=Fixed()))
    trainer.train()
    assert trainer.latest_return == 5

    trainer = make()
    trainer.register_op("pre_steps_log", UTDRHook(trainer))  # which would count no rows
    with pytest.raises(RuntimeError, match="Attach it with its register"):
        trainer.train()


def test_evaluation_is_seeded_and_filmed_and_leaves_training_alone():
    options = {"seed": 3, "create_env_kwargs": {"length": (3, 9)}}
    trainer = make(dataset(1), logger=Memory())
    hook = LogValidationReward(
        environment=Filmable, policy_exploration=None, record_interval=1, video=True, **options
    )
    hook.register(trainer)
    before = torch.get_rng_state()
    trainer.train()
    assert torch.get_rng_state().equal(before)
    expected = evaluate(Filmable, **options)
    assert hook.latest.returns.equal(expected.returns)
    video = trainer.logger.having("video_evaluation")[0].values["video_evaluation"]
    assert isinstance(video, Video)
    assert video.frames[:, 0, 0, 0].tolist() == [*range(expected.lengths[0] + 1)]


def test_a_failed_run_gets_no_last_evaluation():
    trainer = make()
    options = {"environment": fail, "policy_exploration": None, "interval_unit": "frames"}
    LogValidationReward(record_interval=1000, **options).register(trainer)
    at_step(trainer, 2, lambda: [][0])
    with warnings.catch_warnings(record=True) as caught, pytest.raises(IndexError):
        trainer.train()
    assert not caught
    with pytest.raises(TypeError, match="no option 'log_keys'"):
        LogValidationReward(record_interval=1, log_keys=[], **options)


def test_the_bar_goes_to_standard_error(capsys):
    trainer = make(counting(Fixed(), total_frames=30), progress_bar=True, logger=ConsoleLogger())
    LogScalar(logname="mine", log_pbar=True).register(trainer)
    trainer.train()
    out, err = capsys.readouterr()
    assert re.search(r"30/30 .* return 5  mine 1  mine_std 0\s*$", err)
    assert "grad_norm_0" in out
    assert "30/30" not in out


def test_on_a_terminal_the_bar_makes_way_for_tables(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    screen = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stdout", screen)
    monkeypatch.setattr("sys.stderr", screen)
    make(total_frames=32, progress_bar=True, logger=ConsoleLogger(), log_interval=0).train()
    lines = [""]
    for token in re.findall(r"\x1b\[[\d;?]*\w|.", screen.getvalue(), re.S):
        if token == "\n":
            lines.append("")
        elif token == "\x1b[1A":
            lines.pop()
        elif token == "\x1b[2K":
            lines[-1] = ""
        elif token[0] not in "\x1b\r":
            lines[-1] += token
    assert sum("iteration" in line for line in lines) == 4
    assert sum("grad_norm_0" in line for line in lines) == 4
    assert [line for line in lines if "/32" in line] == [lines[-2]]
    assert "32/32" in lines[-2]


@pytest.mark.parametrize("origin", ["dict", "TensorDict", "post_optim_log", "post_steps_log"])
def test_typed_values_and_groups_reach_the_logger(origin):
    def extras(batch=None):
        step = torch.tensor(float(trainer.batches))
        return {
            "loss_errors": Histogram([step, 9]),
            "losses": Scalars({"first": step}),
            "outer": {"inner": {"step": step}},
        }

    def loss(batch):
        output = {**model(batch), **({} if origin.endswith("log") else extras())}
        return TensorDict(output) if origin == "TensorDict" else output

    model = Regression()
    trainer = make(dataset(2), model, loss_module=loss, logger=Memory(), log_interval=0)
    if origin.endswith("log"):
        trainer.register_op(origin, extras)
    trainer.train()

    def logged(name):
        return [record.values[name] for record in trainer.logger.having(name)]

    assert [each.values.tolist() for each in logged("loss_errors")] == [[1, 9], [2, 9]]
    assert logged("losses/first") == logged("outer/inner/step") == [1, 2]


def test_text_from_the_loss_is_not_dropped_in_silence():
    model = Regression()
    trainer = make(model=model, loss_module=lambda batch: {**model(batch), "phase": "warm"})
    with pytest.warns(UserWarning, match="'phase' is a str, and is not logged") as caught:
        trainer.train()
    assert len(caught) == 1


def test_names_cannot_steer_the_terminal(capsys):
    trainer = make(progress_bar=True, logger=ConsoleLogger())
    settings = Hyperparameters({"\x9bkey": "\x1b]0;title\a", "net": "größe\nzwei"})
    trainer.log({"\x1b[2Jx": 1, "run": settings, "log_pbar": True})
    trainer.train()
    out, err = capsys.readouterr()
    assert (out + err).replace("\n", "").isprintable()
    assert "?[2Jx 1" in err
    assert re.search(r"run/\?key +\?]0;title\?\s+run/net +größe *\n +zwei", out)
