"""Two torchrun nodes, each in a folder of its own that holds only its own tasks' data."""

import json
import shutil

import pytest
import torch

import maskedrl
from tests.runs import TRANSFORMER, finish, free_port, outcome, start, torchrun

# One launch tries every case, since starting the processes takes longer than all of them.
SCRIPT = """
import json, os, signal, sys
import maskedrl
from maskedrl.training.loop.trainer import Trainer

update = Trainer.update
def faulty(self):
    if fault and self.step == 2:
        eval(fault)
    return update(self)
Trainer.update = faulty

for name, out, config, changes, faults in json.loads(sys.argv[1]):
    rank = os.environ["RANK"]
    fault = faults.get(rank)
    try:
        ending = maskedrl.train(config | changes.get(rank, {}), out)
    except BaseException as error:
        ending = f"{type(error).__name__}: {error}"
    print(json.dumps([name, ending]), flush=True)
"""


@pytest.fixture(scope="module")
def launch(tiny, tmp_path_factory):
    root, tasks = tmp_path_factory.mktemp("nodes"), tiny()["tasks"]
    nodes = [root / "0", root / "1"]
    for node in nodes:
        node.mkdir()
        (node / "script.py").write_text(SCRIPT)
    for index, task in enumerate(tasks):
        shutil.copy(task["data"], nodes[index % 2] / f"{index}.npz")
    local = [task | {"data": f"{index}.npz"} for index, task in enumerate(tasks)]
    vqcd = tiny(steps=4, mults=[1], eval_every=3, tasks=local)
    masks = TRANSFORMER | {"method": "p2dt", "strategy": "masks", "tasks": local}
    # Rank 0 could not finish this by itself in any patience of a test's.
    endless = masks | {"tasks": [local[0] | {"steps": 10**9}, *local[1:]]}
    cases = [
        ("dependent", "none", masks | {"strategy": "ewc"}, {}, {}),
        ("no data", "none", vqcd | {"tasks": local[::-1][1:]}, {}, {}),
        ("other settings", "none", vqcd, {1: {"seed": 1}}, {}),
        ("bad config", "none", vqcd, {1: {"setps": 1}}, {}),
        ("error", "endless", endless, {}, {1: "1 / 0"}),
        ("signal to 1", "vqcd", vqcd, {}, {1: "signal.raise_signal(15)"}),
        ("error in 0", "vqcd", vqcd, {}, {0: "1 / 0"}),
        ("vqcd", "vqcd", vqcd, {}, {}),
        ("again", "vqcd", vqcd, {}, {}),
        ("first", "masks", masks | {"tasks": local[:1]}, {}, {}),
        ("masks", "masks", masks, {}, {}),
        ("lost", "endless", endless, {}, {1: "os._exit(0)"}),
    ]
    port = free_port()
    processes = [
        start(*torchrun(port, "--nnodes=2", f"--node-rank={rank}"), "script.py", json.dumps(cases), cwd=node)
        for rank, node in enumerate(nodes)
    ]
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        maskedrl.train(vqcd | {"tasks": tasks}, root / "vqcd")
        for count in (1, 3):
            maskedrl.train(masks | {"tasks": tasks[:count]}, root / "masks")
        ends = [finish(process) for process in processes]
    finally:
        torch.set_num_threads(threads)
        for process in processes:
            process.terminate()
    assert [status for status, _, _ in ends] == [0, 0], ends
    return root, [dict(map(json.loads, out.splitlines())) for _, out, _ in ends]


@pytest.mark.parametrize("method", ["vqcd", "masks"])
def test_ranks_that_were_interrupted_or_given_more_tasks_make_one_process_s_run(launch, method):
    root, (first, second) = launch
    assert outcome(root / "0" / method) == outcome(root / method)
    assert first[method] == second[method] == json.loads((root / "0" / method / "results.json").read_text())
    assert second["again"] == first["vqcd"]
    assert sorted(path.name for path in (root / "1").iterdir()) == ["1.npz", "script.py"]


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        ("dependent", ["cannot use 2 ranks: each task trains the weights that all share"]),
        ("no data", ["Rank 0: Task 'climb'", "Rank 1: Task 'swing'", "does not exist"]),
        ("other settings", ["Rank 1", "seed was 0 and is 1"]),
        ("bad config", ["Rank 1", "Did you mean 'steps'"]),
        ("error", ["ZeroDivisionError"]),
        ("error in 0", ["ZeroDivisionError"]),
        ("signal to 1", ["Stopped: 15"]),
    ],
)
def test_one_rank_s_failure_ends_all_with_its_message(launch, case, parts):
    root, endings = launch
    for ending in endings:
        assert all(ending[case].count(part) for part in parts), ending[case]
    assert not (root / "0" / "none").exists()


def test_a_rank_that_vanishes(launch):
    root, (first, _) = launch
    assert "connection to rank 1 was lost" in first["lost"]
    assert (root / "0" / "endless" / "checkpoint-0.safetensors").exists()
