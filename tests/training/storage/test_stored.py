import json
import shutil

import numpy as np
import pytest

import maskedrl
from maskedrl.training import load_config
from tests.training.storage.stored.make import HERE, actions

pytestmark = pytest.mark.parametrize("name", ["format1-vqcd", "format1-p2dt"])


def test_a_stored_run_acts_as_it_did(name):
    for task, expected in json.loads((HERE / name / "actions.json").read_text()).items():
        assert np.ptp(expected) > 0.1
        assert actions(HERE / name, task) == pytest.approx(np.array(expected), abs=1e-4)


def test_a_stored_run_takes_another_task(name, write_data, tmp_path):
    run = shutil.copytree(HERE / name, tmp_path / name)
    config = load_config(run / "config.json")
    tasks = [*config.tasks, {"name": "third", "data": write_data(), "steps": 2}]
    maskedrl.train(config, run, overrides={"tasks": tasks})
    assert np.isfinite(actions(run, "third")).all()
    if config.method == "vqcd":
        assert np.array_equal(actions(run, "first"), actions(HERE / name, "first"))
