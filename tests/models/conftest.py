import pytest

from maskedrl.ops.program import Program


@pytest.fixture
def program_runs(monkeypatch):
    """Lists the programs that have run."""
    runs, run = [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda self, *args: runs.append(self) or run(self, *args))
    return runs
