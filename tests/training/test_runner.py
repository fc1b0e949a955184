"""A run that is stopped in any way, and started again, ends as an unbroken one does."""

import errno
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import metaopt
from metaopt.runs import checkpoints
from metaopt.runs.run import Run
from metaopt.training.progress import Progress


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def newest(workdir):
    return max(checkpoints.saved_updates(workdir / "checkpoints"), default=-1)


@pytest.mark.cpu
def test_signals_save_and_exit_and_kill_9_loses_nothing(
    tiny, unbroken, assert_same_run, launch, tmp_path
):
    flags = f"--experiment={tiny}", f"--workdir={tmp_path}", "--checkpoint_seconds=0"

    process = launch("train", *flags)
    wait_for(lambda: newest(tmp_path) >= 1, process)
    process.send_signal(signal.SIGSTOP)
    with pytest.raises(metaopt.UsageError, match="in use by another run"):
        metaopt.train(tiny, tmp_path)
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGCONT)
    errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert "Saved at step" in errors and "Traceback" not in errors
    stopped = Run(tmp_path)
    assert not stopped.finished and stopped.steps == 32 * newest(tmp_path)

    stopped_at = newest(tmp_path)
    process = launch("train", *flags)
    wait_for(lambda: newest(tmp_path) > stopped_at, process)
    process.kill()
    process.wait()
    assert not Run(tmp_path).finished

    metaopt.train(tiny, tmp_path)
    assert_same_run(tmp_path, unbroken.path)


def test_a_crash_after_any_write_loses_nothing(
    tiny, unbroken, assert_same_run, tmp_path, crash_at, one_compilation
):
    # Each attempt gets one write further than the last, from whatever that one left.
    for count in range(1, 9):
        with crash_at(count):
            metaopt.train(tiny, tmp_path, checkpoint_seconds=0)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"seed": 0, "step": 32')
    metaopt.train(tiny, tmp_path)
    assert_same_run(tmp_path, unbroken.path)


def test_ctrl_c_saves_and_rows_are_on_disk_as_the_run_goes(
    tiny, unbroken, assert_same_run, tmp_path, monkeypatch, one_compilation
):
    seen = {}

    def reach(_, step):
        seen[step] = len(Run(tmp_path).metrics())
        if step == 640:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Progress, "reach", reach)
    with pytest.raises(KeyboardInterrupt, match="Saved at step 640"):
        metaopt.train(tiny, tmp_path)
    metaopt.train(tiny, tmp_path)
    # Three seeds, each with a row at step 0 and one for each quarter.
    assert [seen[step] for step in (320, 640, 960, 1280)] == [6, 9, 12, 15]
    assert_same_run(tmp_path, unbroken.path)


def halve(folder):
    path = folder / "state.npz"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def change_a_number(folder):
    path = folder / "state.npz"
    path.write_bytes(path.read_bytes().replace(b'"step": 320', b'"step": 321', 1))


@pytest.mark.parametrize(
    "damage", [halve, change_a_number, lambda folder: (folder / "state.npz").unlink()]
)
def test_a_damaged_newest_checkpoint_falls_back_and_says_so(
    tiny, unbroken, assert_same_run, tmp_path, caplog, damage, one_compilation
):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    damage(workdir / "checkpoints" / "40")
    metaopt.train(tiny, workdir)
    assert "40 is damaged" in caplog.text
    assert (workdir / "checkpoints" / "40.damaged").is_dir()
    assert_same_run(workdir, unbroken.path)


def test_a_run_with_no_sound_checkpoint_is_refused_and_kept(
    tiny, unbroken, tmp_path, one_compilation
):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    for folder in (workdir / "checkpoints").iterdir():
        halve(folder)
    with pytest.raises(metaopt.UsageError, match="Every checkpoint"):
        metaopt.train(tiny, workdir)
    assert Run(workdir).metrics() == unbroken.metrics()


def test_a_failed_write_is_an_error_and_keeps_the_earlier_checkpoint(tmp_path, monkeypatch):
    state = {"weights": np.random.default_rng(0).random(1_000_000)}
    monkeypatch.chdir(tmp_path)
    folder = Path("lr[0.01]")
    checkpoints.save(folder, checkpoints.Checkpoint(1, state, {}, [True], []))
    # A limit on file size fails a write as a full disk does.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            checkpoints.save(folder, checkpoints.Checkpoint(2, state, {}, [True], []))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    restored = checkpoints.restore(folder)
    assert restored.update == 1
    np.testing.assert_array_equal(restored.state["weights"], state["weights"])


def test_a_finished_run_without_checkpoints_is_left_as_it_is(tiny, unbroken, tmp_path, caplog):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    shutil.rmtree(workdir / "checkpoints")
    before = {path: path.stat().st_mtime_ns for path in workdir.rglob("[!.]*")}
    with caplog.at_level("INFO", "metaopt"):
        assert metaopt.train(tiny, workdir).finished
    assert "already finished" in caplog.text
    assert {path: path.stat().st_mtime_ns for path in workdir.rglob("[!.]*")} == before

    (workdir / "snapshots" / "1280.npz").unlink()
    assert Run(workdir).steps == 960 and "lost its last snapshot" in caplog.text


def test_an_unfinished_run_without_checkpoints_keeps_its_records_and_starts_again(
    tiny, unbroken, assert_same_run, tmp_path, caplog, one_compilation
):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    shutil.rmtree(workdir / "checkpoints")
    (workdir / "snapshots" / "1280.npz").unlink()
    metaopt.train(tiny, workdir)
    assert "starts again" in caplog.text
    assert (workdir / "before_restart" / "snapshots" / "960.npz").exists()
    assert_same_run(workdir, unbroken.path)


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_lost_rows_and_the_last_snapshot_are_rebuilt_from_the_checkpoint(
    tiny, unbroken, assert_same_run, tmp_path, caplog, lose
):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    rows = workdir / "metrics.jsonl"
    rows.write_bytes(rows.read_bytes()[: rows.stat().st_size // 2])
    lose(workdir / "snapshots" / "1280.npz")
    assert Run(workdir).metrics() == unbroken.metrics() and "has lost rows" in caplog.text
    if lose is Path.unlink:
        np.testing.assert_equal(Run(workdir).named_params(), unbroken.named_params())
    metaopt.train(tiny, workdir)
    assert_same_run(workdir, unbroken.path)


def test_lost_rows_that_no_checkpoint_holds_are_reported(unbroken, tmp_path, caplog):
    workdir = Path(shutil.copytree(unbroken.path, tmp_path / "run"))
    shutil.rmtree(workdir / "checkpoints")
    assert len(Run(workdir).metrics()) == 15 and not caplog.text
    rows = workdir / "metrics.jsonl"
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:-1]))
    assert len(Run(workdir).metrics()) == 14 and "has lost rows" in caplog.text


@pytest.mark.cpu
def test_a_run_of_format_1_that_orbax_could_not_index_resumes_as_format_2(tmp_path):
    """Under a path with `[`, Orbax saved the arrays, but neither `d` nor the manifest above."""
    release = Path(__file__).parents[1] / "release"
    shutil.unpack_archive(release / "format_1.zip", tmp_path)
    workdir = (tmp_path / "interrupted" / "supervised").rename(tmp_path / "lr[0.01]")
    for state in workdir.glob("checkpoints/*/state"):
        shutil.rmtree(state / "d")
        (state / "manifest.ocdbt").unlink()
    stopped_at, seen = Run(workdir).steps, []
    run = metaopt.train(tmp_path / "supervised.toml", workdir, callback=seen.append)
    assert seen[0]["step"] > stopped_at > 0 and not list(workdir.glob("checkpoints/*.damaged"))
    assert run.finished and Run(workdir).manifest["format"] == 3
    for name, wanted in Run(tmp_path / "finished" / "supervised").named_params().items():
        np.testing.assert_allclose(run.named_params()[name], wanted, atol=1e-4)
