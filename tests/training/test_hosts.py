"""Real processes on loopback train one run, and whatever goes wrong in one ends them all."""

import json
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest

import metaopt
from metaopt.cli.main import execute
from metaopt.runs import checkpoints, folders
from metaopt.runs.run import Run
from metaopt.training import hosts

pytestmark = pytest.mark.cpu
GRACE = 30  # Seconds, on a busy machine. A process that hangs waits for 300 or more.
LONG = "--set=steps=16000", "--checkpoint_seconds=0"


@pytest.fixture
def start_pair(project, launch):
    def start(*flags, follower=()):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
        shared = "--experiment=own.toml", "--workdir=run", "--json", address, "--processes=2"
        return [
            launch("train", *shared, *flags, *own, f"--process_id={number}", devices=1)
            for number, own in enumerate([(), follower])
        ]

    return start


def wait_for_training(pair):
    while not any(checkpoints.saved_updates(Path("run/checkpoints"))):
        for process in pair:
            assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def ends(pair):
    """The status and errors of each, which must end soon after the first."""
    while all(process.poll() is None for process in pair):
        time.sleep(0.05)
    errors = [process.communicate(timeout=GRACE)[1] for process in pair]
    return [process.returncode for process in pair], errors


def kill_and_see_the_other_end(pair, victim):
    wait_for_training(pair)
    pair[victim].kill()
    statuses, errors = ends(pair)
    assert statuses[1 - victim] == 1 and not Run("run").finished
    last = errors[1 - victim].splitlines()[-1]
    assert "a peer has died" in last and "again to resume" in last, errors[1 - victim]


@pytest.mark.slow
def test_a_killed_follower_ends_the_leader(start_pair):
    kill_and_see_the_other_end(start_pair(*LONG), victim=1)


@pytest.mark.slow
def test_new_hosts_with_no_shared_folder_resume_from_the_copy(start_pair):
    pair = start_pair(*LONG, "--remote=copy")
    while not any(checkpoints.saved_updates(Path("copy/checkpoints"))):
        assert pair[0].poll() is None, pair[0].stderr.read()
        time.sleep(0.005)
    pair[1].send_signal(signal.SIGTERM)
    assert ends(pair)[0] == [143, 143] and Run("copy").steps == Run("run").steps < 16000
    leader, follower = start_pair(
        LONG[0], "--remote=copy", "--workdir=new", follower=["--workdir=no"]
    )
    output, errors = leader.communicate(timeout=600)
    assert "Resuming" in errors and json.loads(output)["uploaded"] and Run("copy").finished
    assert follower.wait(timeout=GRACE) == 0 and not Path("no").exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_run_resumes_after_either_process_is_killed(start_pair, victim):
    kill_and_see_the_other_end(start_pair(*LONG), victim)
    # The follower never looks at the folder, so a stale view of it does no harm.
    leader, follower = start_pair(LONG[0], "--seeds=3", follower=["--workdir=unseen"])
    output, errors = leader.communicate(timeout=600)
    assert "Resuming" in errors and json.loads(output)["steps"] == 16000
    assert follower.wait(timeout=GRACE) == 0 and not Path("unseen").exists()
    alone = metaopt.train("own.toml", "alone", seeds=3, overrides={"steps": 16000})
    np.testing.assert_allclose(Run("run").params(), alone.params(), rtol=1e-5)


@pytest.mark.slow
def test_the_leaders_refusal_ends_both(start_pair):
    with folders.locked(Path("run")):
        statuses, errors = ends(start_pair())
    assert statuses == [2, 2] and all("in use by another run" in text for text in errors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "status", "message"),
    [
        ("--experiment=misspelt", 2, "Unknown experiment"),
        ("--set=learner.rate=0.2", 2, "learner.rate is 0.1 in process 0"),
        ("--checkpoint_seconds=7", 1, "ZeroDivisionError"),
    ],
)
def test_a_followers_error_ends_both(start_pair, flag, status, message):
    with Path("my_task.py").open("a") as task:  # Equal settings, so that no refusal comes first.
        task.write("import sys\n1 / ('--checkpoint_seconds=7' not in sys.argv)\n")
    statuses, errors = ends(start_pair(follower=[flag]))
    assert statuses == [status] * 2 and all(message in text for text in errors)


@pytest.mark.slow
def test_a_signal_to_a_follower_saves_and_stops_both(start_pair):
    pair = start_pair(*LONG)
    wait_for_training(pair)
    pair[1].terminate()
    statuses, errors = ends(pair)
    assert statuses == [128 + signal.SIGTERM] * 2
    assert all(f"Saved at step {Run('run').steps:,}" in text for text in errors)


@pytest.mark.slow
def test_a_follower_waits_for_the_evaluation_and_shares_its_failure(start_pair):
    statuses, errors = ends(start_pair("--set=learner.rate=inf"))
    assert statuses == [2, 2] and all("Every seed turned NaN" in text for text in errors)


@pytest.mark.slow
def test_a_batch_that_is_split_over_two_processes_matches_one(start_pair):
    settings = {"steps": 4000, "network.width": 4, "learner.batch_size": 8, "shards": 2}
    flags = [f"--set={path}={value}" for path, value in settings.items()]
    assert ends(start_pair("--experiment=bernoulli_uniform/fast", *flags))[0] == [0, 0]
    alone = metaopt.train("bernoulli_uniform/fast", "alone", overrides=settings)
    for name, wanted in alone.named_params().items():
        np.testing.assert_allclose(Run("run").named_params()[name], wanted, 1e-5, 1e-5)


def test_the_coordinator_binds_to_the_host_that_was_given(monkeypatch):
    given = {}
    monkeypatch.setattr(hosts.jax.distributed, "initialize", lambda *_, **more: given.update(more))
    flags = ["--coordinator=leader.invalid:1234", "--processes=2", "--process_id=0"]
    with pytest.raises(metaopt.UsageError, match="--experiment is required"):
        execute("train", flags)
    assert given["coordinator_bind_address"] == "leader.invalid:1234"
    with pytest.raises(metaopt.UsageError, match="--local_devices needs"):
        execute("train", ["--local_devices=1"])


def test_a_large_value_passes_through_the_devices_in_bounded_pieces(monkeypatch):
    def gather_from_twins(array):
        sizes.append(2 * array.nbytes)
        return np.stack([array, array])

    sizes, value = [], np.random.default_rng(0).random(100_000)
    monkeypatch.setattr(hosts.jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "_all_gather", gather_from_twins)
    monkeypatch.setattr(hosts, "EXCHANGE_BYTES", 2**16)
    np.testing.assert_equal(hosts.gathered(value), [value, value])
    assert max(sizes) <= 2**16
