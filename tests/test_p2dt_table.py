import pytest

import maskedrl
from benchmarks.p2dt_table import Stage
from maskedrl.training import load_config
from tests.training.conftest import tiny, write_data  # noqa: F401
from tests.training.learners.test_p2dt import TINY


@pytest.mark.parametrize("strategy", ["ewc", "masks"])
def test_shared_stages_give_what_a_whole_run_does(tiny, tmp_path, strategy):  # noqa: F811
    settings = TINY | {"strategy": strategy, "tasks": tiny()["tasks"][:2]}
    other = settings | ({"penalty": 0, "tasks": settings["tasks"][:1]} if strategy == "ewc" else {})
    Stage(load_config(other), 0, tmp_path).run()
    first, second = (Stage(load_config(settings), index, tmp_path) for index in range(2))
    assert second.record() is None
    second.run()
    expected = maskedrl.train(settings, tmp_path / "run")["stages"]
    assert [stage.record()["scores"] for stage in (first, second)] == [stage["scores"] for stage in expected]
