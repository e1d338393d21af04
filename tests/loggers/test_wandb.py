"""Offline wandb runs, read back from their files."""

import json
import math
import os
import struct
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from rollstream.loggers import Histogram, Hyperparameters, Image, Scalars, Video, WandbLogger
from tests.loggers.support import decode, film

BLOCK, FILE_HEADER, CHUNK_HEADER = 32768, 7, struct.Struct("<IHB")


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in "DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "ARTIFACT_DIR":
            patch.setenv(f"WANDB_{name}", str(tmp_path_factory.mktemp("wandb")))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        import wandb

        quiet = dict(x_disable_stats=True, x_disable_meta=True, console="off", silent=True)
        wandb.setup(wandb.Settings(**quiet))
        yield wandb
        children = psutil.Process().children(recursive=True)
        services = [child for child in children if child.name().startswith("wandb")]
        wandb.teardown()
        assert services
        assert not psutil.wait_procs(services, timeout=60)[1]


def read(run, kind):
    """A run's file is a LevelDB log, whose records are cut into chunks at the ends of blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = Path(run.settings.sync_file).read_bytes()
    at, pending, records = FILE_HEADER, b"", []
    while at < len(data):
        if -at % BLOCK < CHUNK_HEADER.size:
            at += -at % BLOCK
        _, size, position = CHUNK_HEADER.unpack_from(data, at)
        at += CHUNK_HEADER.size + size
        pending += data[at - size : at]
        if position in (1, 4):  # whole, or last
            records.append(Record.FromString(pending))
            pending = b""
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def as_dict(items):
    return {item.key or ":".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(run):
    rows = [as_dict(row.item) for row in read(run, "history")]
    return [{name: value for name, value in row.items() if name[0] != "_"} for row in rows]


def axes(run):
    return {m.name or m.glob_name: m.step_metric for m in read(run, "metric") if m.step_metric}


@pytest.mark.parametrize("x_axis", ["env_step", "iteration"])
def test_steps_that_go_back_keep_every_record(x_axis):
    logged = (1, 2, 3, 2, 2, 4)
    with WandbLogger(project="test", x_axis=x_axis) as logger:
        for i in logged:
            logger.log({"loss": Scalars({"q": i / 4}), "a*b": i}, iteration=i, env_step=8 * i)
        logger.log({"offline": -math.inf}, iteration=5)
    assert history(logger.run) == [
        *({"loss/q": i / 4, "a*b": i, "iteration": i, "env_step": 8 * i} for i in logged),
        {"offline": -math.inf, "iteration": 5},
    ]
    assert axes(logger.run).items() >= {"loss/q": x_axis, "offline": "iteration"}.items()
    assert [end.exit_code for end in read(logger.run, "exit")] == [0]


def test_every_kind_of_value_and_a_run_that_fails():
    dark = np.eye(4, dtype=np.uint8)
    values = dict(h=Histogram([1, 1, 3, math.nan]), picture=Image(dark), film=Video(film()))
    with pytest.raises(ZeroDivisionError), WandbLogger() as logger:
        files = Path(logger.run.dir)
        logger.log({"run": Hyperparameters({"lr": 0.1})}, iteration=0)
        logger.log({"run": Hyperparameters({"lr": 0.2}), **values}, iteration=1, env_step=8)
        raise ZeroDivisionError
    (row,) = history(logger.run)
    assert row["h:values"] == [2, *[0] * 62, 1]
    assert row["h:bins"] == pytest.approx(np.linspace(1, 3, 65))
    assert row["h.not_finite"] == 1
    assert np.array_equal(decode((files / row["picture:path"]).read_bytes(), "L")[0], [dark])
    assert np.array_equal(decode((files / row["film:path"]).read_bytes())[0], film())
    updates = [as_dict(config.update) for config in read(logger.run, "config")]
    assert [update["run.lr"] for update in updates if "run.lr" in update] == [0.1, 0.2]
    assert [end.exit_code for end in read(logger.run, "exit")] == [1]


def test_the_users_run_is_never_finished(wandb):
    with wandb.init() as run:
        for i, logger in enumerate([WandbLogger(run), WandbLogger(), own := WandbLogger(name="b")]):
            with logger:
                logger.log({"a": i}, iteration=i)
        with pytest.raises(TypeError, match="project would have no effect"):
            WandbLogger(run, project="other")
        late = WandbLogger()
        wandb.log({"mine": 1})
    with pytest.warns(RuntimeWarning, match="WandbLogger failed"):
        late.log({"a": 3}, iteration=3)
    assert history(run) == [{"a": 0, "iteration": 0}, {"a": 1, "iteration": 1}, {"mine": 1}]
    assert history(own.run) == [{"a": 2, "iteration": 2}]


@pytest.mark.parametrize(
    ("given", "expected"), [({}, "false"), ({"WANDB_ERROR_REPORTING": "x"}, "x")]
)
def test_error_reporting_is_off_before_wandb_is_imported(given, expected, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(os, "environ", dict(given))
    with pytest.raises(ImportError, match="'wandb' extra"):
        WandbLogger()
    assert os.environ["WANDB_ERROR_REPORTING"] == expected


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"WandbLogger\(project=...\)"):
        WandbLogger("my-project")
    with pytest.raises(TypeError, match="leaves other runs"):
        WandbLogger(reinit="finish_previous")
