import errno
import itertools
import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import maskedrl
from maskedrl.errors import Stopped, UserError
from maskedrl.training import Run
from maskedrl.training.loop import trainer
from maskedrl.training.storage import folder
from maskedrl.training.storage.metrics import Metrics
from tests.runs import TRANSFORMER, actions, contents, outcome

VARIANTS = {
    "vqcd": None,
    "p2dt": {"method": "p2dt"},
    "dt": {"method": "dt"},
    "masks": {"method": "p2dt", "strategy": "masks"},
}


@pytest.fixture(autouse=True)
def _frequent_reports(monkeypatch):
    monkeypatch.setattr(trainer, "REPORT_EVERY", 3)


@pytest.fixture
def short(tiny):
    def make(variant="vqcd", **changes):
        tasks = tiny()["tasks"][1:]
        own = tiny(steps=4, mults=[1], ema_every=2) if variant == "vqcd" else TRANSFORMER | VARIANTS[variant]
        return own | {"tasks": tasks, "eval_every": 2} | changes

    return make


def stop(config, out, after=2, number=signal.SIGTERM):
    """Train, and receive a signal during update number `after`."""
    calls, update = iter(range(1, 10**6)), trainer.Trainer.update

    def signalled(self):
        if next(calls) == after:
            signal.raise_signal(number)
        return update(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "update", signalled)
        with pytest.raises(Stopped) as stopped:
            maskedrl.train(config, out)
    assert stopped.value.signal == number


@pytest.mark.parametrize(("variant", "stride"), [("vqcd", 13), ("p2dt", 1), ("dt", 7), ("masks", 7)])
def test_a_crash_at_any_write_resumes_to_the_same_run(short, tmp_path, monkeypatch, variant, stride):
    config, crashes, sync = short(variant, checkpoint_seconds=0), [], folder._sync

    def copy(path, flags):
        # Twice for each file: with its draft written, and just after that has taken its place.
        crashes.append(shutil.copytree(tmp_path / "whole", tmp_path / str(len(crashes))))

    monkeypatch.setattr(folder, "_sync", copy)
    maskedrl.train(config, tmp_path / "whole")
    monkeypatch.setattr(folder, "_sync", sync)
    expected = outcome(tmp_path / "whole")
    assert {line["event"] for line in expected["metrics"]} == {"loss", "evaluation", "stage"}
    for crash in crashes[:: 2 * stride]:
        if (crash / "metrics.jsonl").exists():
            with (crash / "metrics.jsonl").open("a") as log:
                log.write('{"event": "lo')
        maskedrl.train(config | {"checkpoint_seconds": 60}, crash)
        assert outcome(crash) == expected, crash


@settings(max_examples=2)
@given(stops=st.lists(st.integers(1, 9), min_size=2, max_size=3))
def test_signals_save_first(short, tmp_path_factory, stops):
    config, whole, cut = short(), tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("cut")
    handler = signal.getsignal(signal.SIGINT)
    for after, number in zip(stops, (signal.SIGINT, signal.SIGTERM, signal.SIGINT), strict=False):
        stop(config, cut, after, number)
    assert signal.getsignal(signal.SIGINT) is handler

    counts, update = {whole: 0, cut: 0}, trainer.Trainer.update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "update", lambda t: counts.update({out: counts[out] + 1}) or update(t))
        for out in counts:
            maskedrl.train(config, out)
    assert counts[cut] == counts[whole] - sum(stops)
    assert outcome(cut) == outcome(whole)


def test_a_full_disk_at_any_write(short, tmp_path, monkeypatch):
    config = short("dt", eval_every=0)
    maskedrl.train(config, tmp_path / "whole")
    rename, record = Path.replace, Metrics._record

    def spend(function):
        def limited(*arguments):
            nonlocal room
            if (room := room - 1) < 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return limited

    monkeypatch.setattr(Path, "replace", spend(rename))
    monkeypatch.setattr(Metrics, "_record", spend(record))
    for allowance in itertools.count():
        room = allowance
        with suppress(UserError):
            maskedrl.train(config, tmp_path / "cut")
            break
    assert allowance > 10
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


def test_a_finished_run_is_left_alone(tiny, trained, tmp_path):
    copy, notes = shutil.copytree(trained, tmp_path / "copy"), []
    config = tiny(tasks=[task | {"data": "gone.npz"} for task in tiny()["tasks"]])
    results = maskedrl.train(config, copy, on_note=notes.append)
    assert results == json.loads((trained / "results.json").read_text())
    assert "nothing to do" in notes[0]
    assert contents(copy) == contents(trained)


def test_what_is_refused(short, write_data, tmp_path):
    config, out = short("p2dt"), tmp_path / "run"
    first, second = config["tasks"]
    stop(config, out)
    before = contents(out)
    for changes, message in [
        ({"lr": 0.5, "seed": 1}, "seed was 0 and is 1; lr was .* and is 0.5"),
        ({"method": "dt"}, "method was 'p2dt'"),
        ({"capacity": 4}, "capacity was not set and is 4"),
        ({"target_returns": {"climb": 1.0}}, "target_returns was"),
        ({"tasks": [first]}, "the tasks were"),
        ({"tasks": [second, first]}, "new ones go at the end"),
        ({"tasks": [first, second | {"steps": 9}]}, r"tasks\[1\].steps was not set"),
        ({"tasks": [first | {"data": write_data(2, 1, seed=1)}, second]}, "'climb'.*not the data"),
        ({"tasks": [first, second | {"data": write_data(5, 2, length=20)}]}, "filed'.*not the data"),
    ]:
        with pytest.raises(UserError, match=message):
            maskedrl.train(config | changes, out)
    with folder.sole_writer(out), pytest.raises(UserError, match="Another process is writing"):
        maskedrl.train(config, out)
    assert contents(out) == before

    checkpoint = out / "checkpoint-0.safetensors"
    checkpoint.write_bytes((whole := checkpoint.read_bytes())[:-1] + bytes([whole[-1] ^ 1]))
    with pytest.raises(UserError, match=r"checkpoint-0.safetensors is damaged"):
        maskedrl.train(config, out)
    checkpoint.write_bytes(whole)

    # The same values in another place and another file are the same data.
    np.savez_compressed(tmp_path / "moved.npz", **np.load(first["data"]))
    maskedrl.train(config | {"tasks": [first | {"data": tmp_path / "moved.npz"}, second]}, out)
    maskedrl.train(config, tmp_path / "whole")
    assert outcome(out) == outcome(tmp_path / "whole")


@pytest.mark.parametrize("lost", ["weights.safetensors", "results.json"])
def test_a_run_that_lost_a_file_is_not_trained_over(short, tmp_path, lost):
    stop(short("dt"), tmp_path, after=6)
    (tmp_path / lost).unlink()
    before = contents(tmp_path)
    with pytest.raises(UserError, match=lost):
        maskedrl.train(short("dt"), tmp_path)
    assert contents(tmp_path) == before


def test_another_programs_folder_is_not_touched(short, tmp_path):
    (tmp_path / "run.json").write_text('{"id": 3}')
    with pytest.raises(UserError, match=r"run\.json"):
        maskedrl.train(short(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


@pytest.mark.parametrize("seconds", [0, 60])
def test_divergence_keeps_the_last_good_state(short, tmp_path, monkeypatch, seconds):
    config, update = short("dt", checkpoint_seconds=seconds), trainer.Trainer.update
    maskedrl.train(config, tmp_path / "whole")

    def poisoned(self):
        loss = update(self)
        if self.step == 3:  # the last update, so that no loss shows it
            self.phase.parameters[0].detach().fill_(torch.nan)
        return loss

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "update", poisoned)
        with pytest.raises(UserError, match="climb: transformer: the loss or a weight is NaN"):
            maskedrl.train(config, tmp_path / "cut")
    maskedrl.train(config, tmp_path / "cut")
    assert outcome(tmp_path / "cut") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("variant", ["vqcd", "p2dt"])
def test_periodic_evaluations_do_not_disturb_training(short, tmp_path, variant):
    for every in (0, 1):
        maskedrl.train(short(variant, eval_every=every), tmp_path / str(every))
    plain, watched = outcome(tmp_path / "0"), outcome(tmp_path / "1")
    played = [line for line in watched["metrics"] if line["event"] == "evaluation"]
    assert [(line["task"], line["step"]) for line in played] == [("climb", 1), ("climb", 2), ("climb", 3)]
    assert plain == watched | {"metrics": [line for line in watched["metrics"] if line not in played]}


def test_tensorboard_shows_each_line_once(short, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = short("dt", steps=7)
    stop(config, tmp_path, after=4)
    stop(config | {"tensorboard": True}, tmp_path, after=7)
    maskedrl.train(config | {"tensorboard": True}, tmp_path)
    board = events.EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    lines = [line for line in outcome(tmp_path)["metrics"] if line["event"] == "loss"]
    for task in ("climb", "../filed"):
        shown = board.Scalars(f"{task}/transformer/loss")
        assert [event.step for event in shown] == [3, 6, 7]
        expected = [line["loss"] for line in lines if line["task"] == task]
        assert [event.value for event in shown] == pytest.approx(expected)
    assert [event.step for event in board.Scalars("climb/stage/mean_return")] == [1, 2]
    assert [path.is_file() for path in (tmp_path / "tensorboard").iterdir()] == [True]


@pytest.mark.parametrize(("variant", "after"), [("vqcd", 24), ("masks", 6)])
def test_unfinished_tasks_can_give_way_to_others(short, write_data, tmp_path, variant, after):
    config = short(variant, eval_every=0, **({"align_ratio": 1.0, "inverse_ratio": 2.0} if after > 6 else {}))
    stop(config, tmp_path, after)
    before = actions(tmp_path, "climb")
    assert Run.open(tmp_path).discard_unfinished() == ["../filed"]
    config["tasks"][1] |= {"data": write_data(4, 3), "steps": 2}
    maskedrl.train(config, tmp_path)
    assert actions(tmp_path, "climb") == before
    assert maskedrl.load_policy(tmp_path, "../filed").act(np.zeros(4)).shape == (3,)
    assert max(line.get("step", 0) for line in outcome(tmp_path)["metrics"] if line["task"] != "climb") <= 4
