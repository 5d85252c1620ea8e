import pytest

from maskedrl.ops.program import Program


@pytest.fixture
def program_runs(monkeypatch):
    """Lists the programs of residual blocks that have run. A conditioner's is told by its memory order."""
    runs, run = [], Program.__call__

    def listed(program, *args):
        runs.extend([] if program.batch_last else [program])
        return run(program, *args)

    monkeypatch.setattr(Program, "__call__", listed)
    return runs
