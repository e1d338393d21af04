"""The limits on a run's optimizer steps, and on its numbered checkpoints."""

import pytest

from rollstream.training import MiniBatches
from tests.training.support import at_step, dataset, fail, make, saved_steps


def numbered(folder):
    return sorted(int(path.stem.split("-")[1]) for path in folder.glob("run.*-*.pt"))


def test_a_run_ends_after_its_optimizer_steps_and_resumes_to_more(tmp_path):
    def run(steps):
        file = tmp_path / "run.pt"
        trainer = make(dataset(9), num_epochs=2, total_optim_steps=steps, save_trainer_file=file)
        MiniBatches(4).register(trainer)
        if file.exists():
            trainer.load_from_file(file)
        trainer.train()
        return trainer.optim_count, trainer.batches, saved_steps(trainer), trainer.finished

    assert run(7) == (7, 2, 7, True)
    assert run(7) == run(3) == (7, 2, 7, True)
    assert run(11) == (11, 3, 11, True)


def test_frames_end_a_run_if_they_come_first():
    trainer = make(total_frames=16, total_optim_steps=3)
    trainer.train()
    assert trainer.optim_count == 2


@pytest.mark.parametrize("backend", ["torch", "memmap"])
def test_the_latest_numbered_checkpoints_are_kept_across_a_resume(backend, tmp_path):
    options = dict(save_trainer_interval=16, keep_checkpoints=3, checkpoint_backend=backend)
    options["save_trainer_file"] = tmp_path / "run.pt"
    first = make(dataset(9), **options)
    first.save_trainer(name="8")
    at_step(first, 7, lambda: first.report_evaluation(1.0))  # this save must push none out
    first.train()
    assert numbered(tmp_path) == [48, 64, 72]
    assert [saved_steps(first, f"frames-{n}") for n in (48, 64, 72)] == [6, 8, 9]

    make(dataset(10), **options).load_from_file(first.checkpoint_path()).train()
    kept = {f"run{x}.pt" for x in ("", ".8", ".best", ".frames-64", ".frames-72", ".frames-80")}
    assert {path.name for path in tmp_path.iterdir()} == kept


def test_a_run_that_goes_back_keeps_its_own_and_spares_the_later_ones(tmp_path):
    options = dict(save_trainer_interval=1, save_interval_unit="optim_steps")
    options["save_trainer_file"] = tmp_path / "run.pt"
    make(dataset(6), keep_checkpoints=5, **options).train()
    again = make(dataset(4), keep_checkpoints=2, **options)
    again.load_from_file(tmp_path / "run.optim_steps-2.pt").train()
    assert numbered(tmp_path) == [3, 4, 5, 6]


def test_a_failed_state_pushes_no_good_checkpoint_out(tmp_path):
    options = dict(save_trainer_interval=8, keep_checkpoints=1)
    trainer = make(save_trainer_file=tmp_path / "run.pt", **options)
    trainer.register_op("optimizer", lambda *_: fail() if trainer.optim_count == 2 else None)
    with pytest.raises(ZeroDivisionError), pytest.warns(RuntimeWarning, match="cut short"):
        trainer.train()
    assert numbered(tmp_path) == [16]


def test_a_users_file_in_an_old_checkpoint_is_not_deleted(tmp_path):
    options = dict(save_trainer_interval=8, keep_checkpoints=1, checkpoint_backend="memmap")
    trainer = make(save_trainer_file=tmp_path / "run.pt", **options)
    note = tmp_path / "run.frames-8.pt" / "note.txt"
    at_step(trainer, 2, note.touch)
    trainer.train()
    assert list(note.parent.iterdir()) == [note]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(keep_checkpoints=2), "Give save_trainer_file"),
        (dict(keep_checkpoints=0, save_trainer_file="run.pt"), "keep_checkpoints must be"),
        (dict(total_optim_steps=0), "total_optim_steps must be"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)
