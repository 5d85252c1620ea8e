import subprocess
import sys
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskedrl import data
from maskedrl.data import columns
from maskedrl.errors import UserError


def arrays(lengths=(4, 1, 5), terminated=(True, False, False), obs_dim=3, **changes):
    """D4RL's layout; a change of None removes the key."""
    rng = np.random.default_rng(0)
    steps, last = sum(lengths), np.cumsum(lengths) - 1
    observations = rng.normal(size=(steps, obs_dim))
    following = np.roll(observations, -1, axis=0)
    following[last] = rng.normal(size=(len(last), obs_dim))
    terminals, timeouts = np.zeros((2, steps), bool)
    terminals[last], timeouts[last] = terminated, np.logical_not(terminated)
    content = {
        "observations": observations,
        "next_observations": following,
        "actions": rng.normal(size=(steps, 2)),
        "rewards": rng.normal(size=steps),
        "terminals": terminals,
        "timeouts": timeouts,
    }
    return {key: value for key, value in (content | changes).items() if value is not None}


def write(path, content):
    if path.suffix.lower() == ".npz":
        with path.open("wb") as file:
            np.savez_compressed(file, **content)
    else:
        with h5py.File(path, "w") as file:
            file.update(content)
    return path


@pytest.fixture(params=["d.npz", "d.hdf5"])
def load(request, tmp_path):
    return lambda content, **options: data.load(write(tmp_path / request.param, content), **options)


@given(
    shape=st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=6),
    flag=st.sampled_from([bool, np.uint8, np.int64, np.float32, np.float64]),
    column=st.booleans(),
    block=st.sampled_from([1, 7, 1 << 18]),
    name=st.sampled_from(["d.npz", "d.NPZ", "d.h5", "d.H5", "d.hdf5", "d é.HDF5"]),
)
def test_every_step_comes_back_in_its_episode(tmp_path, monkeypatch, shape, flag, column, block, name):
    monkeypatch.setattr(columns, "BLOCK_VALUES", block)
    lengths, terminated = zip(*shape, strict=True)
    content = arrays(lengths, terminated)
    stored = content | {key: content[key].astype(flag) for key in ("terminals", "timeouts")}
    if column:
        stored |= {key: stored[key][:, None] for key in ("terminals", "timeouts", "rewards")}
    episodes = data.load(str(write(tmp_path / name, stored)))
    assert [(len(e), e.terminated) for e in episodes] == shape
    for key in ("observations", "actions", "rewards"):
        joined = np.concatenate([getattr(e, key) for e in episodes])
        np.testing.assert_array_equal(joined, content[key].astype(np.float32), strict=True)
    finals = content["next_observations"][np.cumsum(lengths) - 1].astype(np.float32)
    np.testing.assert_array_equal([e.final_observation for e in episodes], finals)


def test_last_episode_without_a_flag_is_kept_but_not_averaged(load):
    episodes = load(arrays((4, 4, 2), (True, True, False), timeouts=np.zeros(10), rewards=np.ones(10)))
    assert episodes.lengths.tolist() == [4, 4, 2]
    assert not episodes[-1].terminated
    assert episodes.mean_return == 4


def test_without_timeouts_resets_are_found_from_next_observations(load):
    assert load(arrays((1200, 3, 5), (False, True, False), timeouts=None)).lengths.tolist() == [1200, 3, 5]


def test_without_timeouts_or_next_observations_the_time_limit_ends_episodes(load):
    content = arrays((30, 2400), (True, False), timeouts=None, next_observations=None)
    assert load(content).lengths.tolist() == [30, 1000, 1000, 400]
    assert load(content, time_limit=1200).lengths.tolist() == [30, 1200, 1200]
    assert load(content)[0].final_observation is None


def test_demonstrations_without_rewards(load):
    episodes = load(arrays(rewards=None, terminals=None, timeouts=None, episode_lengths=np.array([7, 3])))
    assert episodes.lengths.tolist() == [7, 3]
    assert episodes.rewards is episodes[0].rewards is episodes.mean_return is None
    with pytest.raises(UserError, match="no rewards"):
        episodes.returns_to_go(0.99)


def test_one_wide_observations_and_actions(load):
    episodes = load(arrays(observations=np.arange(10.0), next_observations=None, actions=np.arange(10.0) - 3))
    assert episodes.observations.shape == episodes.actions.shape == (10, 1)
    assert (episodes.action_low, episodes.action_high) == (-3, 6)


def test_dict_observations_lie_in_sorted_order(load):
    parts = {"observations/z": np.ones((10, 2)), "observations/goal/x": np.zeros(10)}
    episodes = load(arrays(observations=None, next_observations=None, **parts))
    assert episodes.observation_keys == ("goal/x", "z")
    assert episodes.observations[0].tolist() == [0, 1, 1]


def test_column_major_and_big_endian_arrays(load, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_VALUES", 6)
    values = np.arange(30.0).reshape(10, 3)
    episodes = load(arrays(observations=np.asfortranarray(values), actions=values.astype(">f4")))
    np.testing.assert_array_equal(episodes.observations, values)
    np.testing.assert_array_equal(episodes.actions, values)


def spoiled(key, row, value):
    values = arrays()[key].astype(float)
    values[row] = value
    return {key: values}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (spoiled("observations", 6, np.nan), "episode 2, key 'observations': step 1"),
        (spoiled("observations", 6, np.nan) | {"timeouts": None}, "episode 2, key 'observations': step 1"),
        (spoiled("actions", 4, -np.inf), "episode 1, key 'actions': step 0"),
        (spoiled("rewards", 3, 1e300), "episode 0, key 'rewards': step 3"),
        (spoiled("terminals", 2, np.nan), "key 'terminals': row 2"),
        ({"actions": None}, "key 'actions' is missing"),
        ({"rewards": np.zeros(9)}, "key 'rewards': has 9 rows"),
        ({"rewards": np.zeros((10, 2))}, "key 'rewards': has 2 values"),
        ({"rewards": np.float32(1)}, r"key 'rewards': has shape \(\)"),
        ({"rewards": np.array([b"a"] * 10)}, "key 'rewards': holds .*not real numbers"),
        ({"actions": np.zeros(10, int)}, "key 'actions'.*discrete"),
        ({"actions": np.zeros((0, 2))}, "no steps"),
        ({"observations": np.zeros((10, 8, 8, 3), np.uint8)}, "key 'observations'.*Images"),
        ({"terminals": None, "timeouts": None}, "where episodes end"),
        ({"episode_lengths": np.array([4, 4])}, "key 'episode_lengths'.*10 steps"),
        ({"episode_lengths": np.array([11, -1])}, "key 'episode_lengths'"),
        ({"timeouts": None, "next_observations": np.zeros((10, 3))}, "shuffled"),
    ],
)
def test_bad_content_is_refused_by_name(load, changes, message):
    with pytest.raises(UserError, match=rf"d\.(npz|hdf5).*{message}"):
        load(arrays(**changes))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_are_never_opened(tmp_path):
    trap = np.array([Trap(tmp_path / "sprung")] * 10)
    with pytest.raises(UserError, match="key 'observations': holds pickled"):
        data.load(write(tmp_path / "d.npz", arrays(observations=trap)))
    assert len(data.load(write(tmp_path / "d.npz", arrays(infos=trap)))) == 3
    assert not (tmp_path / "sprung").exists()


def test_ragged_hdf5_rows_are_refused(tmp_path):
    path = write(tmp_path / "d.h5", arrays(actions=None))
    with h5py.File(path, "a") as file:
        file.create_dataset("actions", (10,), h5py.vlen_dtype(np.float32))
    with pytest.raises(UserError, match=r"key 'actions'.*ragged"):
        data.load(path)


@pytest.mark.parametrize("name", ["d.npz", "d.h5"])
@given(fraction=st.floats(0, 0.99))
def test_truncated_files_are_refused(tmp_path, name, fraction):
    path = write(tmp_path / name, arrays())
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=name):
        data.load(path)


@given(position=st.floats(0, 0.999), bits=st.integers(1, 255))
def test_a_damaged_npz_is_refused_or_unharmed(tmp_path, position, bits):
    path = write(tmp_path / "d.npz", arrays())
    whole, content = data.load(path), bytearray(path.read_bytes())
    content[int(position * len(content))] ^= bits
    path.write_bytes(content)
    try:
        episodes = data.load(path)
    except UserError:
        return
    np.testing.assert_array_equal(episodes.observations, whole.observations)


def test_data_too_large_for_memory_is_refused_from_its_header(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 4)}
    with h5py.File(tmp_path / "d.h5", "w") as file, zipfile.ZipFile(tmp_path / "d.npz", "w") as archive:
        for key in ("observations", "actions"):
            file.create_dataset(key, header["shape"], "f4", chunks=(8, 4))
            with archive.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
    for name in ("d.h5", "d.npz"):
        with pytest.raises(UserError, match="GiB of memory"):
            data.load(tmp_path / name)


@pytest.mark.parametrize("name", ["d.npz", "d.h5"])
def test_float64_files_are_streamed(tmp_path, monkeypatch, name):
    monkeypatch.setattr(columns, "BLOCK_VALUES", 1 << 12)
    path = write(tmp_path / name, arrays([500] * 40, [False] * 40, obs_dim=16))
    tracemalloc.start()
    episodes = data.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.8 * (episodes.observations.nbytes + episodes.actions.nbytes)


def test_missing_and_unknown_files(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        data.load(tmp_path / "d.pkl")
    (tmp_path / "d.pkl").touch()
    with pytest.raises(UserError, match="must end in"):
        data.load(tmp_path / "d.pkl")


def test_reading_imports_no_simulator(tmp_path):
    paths = [write(tmp_path / name, arrays()) for name in ("d.npz", "d.h5")]
    code = (
        "import sys; sys.modules.update(gymnasium=None, mujoco=None, minari=None);"
        "from maskedrl import data, envs; print([len(data.load(path)) for path in sys.argv[1:]])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True).strip() == "[3, 3]"


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    path = write(tmp_path / "d.h5", arrays())
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(UserError, match=r"needs h5py.*maskedrl\[sim\]"):
        data.load(path)


@pytest.mark.parametrize(("known", "unknown"), [("timeouts", "dones"), ("terminals", "truncated")])
def test_a_flag_under_another_name_is_not_ignored(tmp_path, known, unknown):
    steps = {"observations": np.ones((4, 2)), "actions": np.ones(4)}
    np.savez(tmp_path / "a.npz", **steps, **{known: [0, 0, 0, 1], unknown: [0, 1, 0, 0]})
    with pytest.raises(UserError, match=f"key '{unknown}': is not read"):
        data.load(tmp_path / "a.npz")
