"""`--remote`: keep a copy of a run at an address, and take the run up from there.

A thread uploads after each checkpoint, and skips to the newest if it falls behind. Failures are
retried with pauses of up to a minute. If the last upload fails seven times, the command says so and
still exits with 0. If both the folder and the address hold the run, it goes on from whichever is
further. An address with other content is refused. A second process with the same address takes the
copy over, and the first stops uploading.
"""

import contextlib
import logging
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from metaopt._utils.checks import UsageError
from metaopt.runs import folders, manifests, stores
from metaopt.runs.manifests import Manifest
from metaopt.training.signals import Interrupted

FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 60.0
_LAST_TRIES = 7  # Once training has ended, so many failures in a row end the uploads too.
_QUIET_SECONDS = 2.0
_WRITER = ".writer"  # It holds a token of the process that may write.
_STAGE = ".upload-"
_LOG = logging.getLogger(__name__)


class _TakenOver(Exception):
    pass


class RemoteCopy:
    """The copy of one run folder. A thread uploads to it, and only the leading process uses it.

    Attributes:
        is_current: After `uploading`, whether it holds all that was saved.
    """

    def __init__(self, address: str | os.PathLike[str], folder: Path) -> None:
        if not isinstance(address, str | os.PathLike) or not os.fspath(address):
            raise UsageError("--remote must be an address, such as gs://bucket/run, or a folder.")
        self._store, self._folder, self.is_current = stores.Store(address), folder, True
        self.shown, there, here = self._store.shown, self._store.local, folder.resolve()
        if there and (there.is_relative_to(here) or here.is_relative_to(there)):
            raise UsageError("--remote and --workdir must be two folders, neither in the other.")
        self._token = uuid.uuid4().hex.encode()
        self._writer: bytes | None = None
        self._manifest: bytes | None = None
        self._sent: dict[str, tuple[int, int]] = {}
        self._failures, self._is_taken, self._is_whole = 0, False, True
        self._guard, self._ending = threading.Lock(), threading.Event()
        self._waiting: Path | None = None
        self._thread: threading.Thread | None = None

    def open(self) -> Manifest | None:
        """The run that it holds, if any. A place that holds anything else is refused."""
        self._writer = self._present_writer()
        self._manifest = self._store.read(manifests.FILE)
        self._note_as_sent()
        if self._manifest is not None:
            return manifests.parsed(self._manifest, self.shown)
        if name := folders.first_foreign(self._store.entries()):
            raise UsageError(
                f"{self.shown} is not empty: it holds other files, such as {name}, and no "
                f"{manifests.FILE}. Use a new or empty --remote."
            )
        return None

    def refusal(self, why: str) -> UsageError:
        return UsageError(
            f"{self.shown} holds a different run: {why}. Repeat its settings to resume it, or use "
            "another --remote."
        )

    def catch_up(self, own: Manifest | None, copy: Manifest) -> None:
        """Download the copy if it is further on than the folder's run. Hold the lock for this."""
        if own and not self._is_ahead(own, copy):
            return
        _LOG.info("Fetching the run from %s.", self.shown)
        assert self._manifest is not None
        stage, target = self._new_stage(), stores.Store(self._folder)
        try:
            self._store.download(stage, self._manifest, to_resume=True)
            if own is None:  # Clear away a start that failed. run.json goes last.
                target.remove(sorted(target.files(), key=lambda name: name == manifests.FILE))
            stores.copy_run(stage, target, lambda name, _: target.put(stage, name))
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        self._note_as_sent()

    def _is_ahead(self, own: Manifest, copy: Manifest) -> bool:
        def beginning(manifest: Manifest) -> tuple:
            origin = manifest["init"] and manifest["init"]["checksum"]
            return origin, manifest["backend"], manifest["first_format"]

        if beginning(own) != beginning(copy):
            raise self.refusal("it began from other parameters, physics or rules than the folder's")
        ours = (
            stores.seed_count(own),
            *stores.newest_checkpoints(stores.run_files(self._folder)),
        )
        theirs = stores.seed_count(copy), *stores.newest_checkpoints(self._store.files())
        if 0 <= max(ours, theirs)[1] < min(ours, theirs)[1]:
            raise UsageError(
                f"Of {self._folder} and {self.shown}, one has more seeds and the other more steps. "
                "Use a new --workdir to go on from the copy, or a new --remote."
            )
        return theirs > ours

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """What a block leaves is uploaded. If it fails or is stopped, what it last saved is."""
        try:
            yield
            self.save()
        except (Exception, Interrupted):  # A second Ctrl-C waits for nothing.
            self._wait()
            raise
        self._wait()

    def save(self) -> None:
        """Have the folder uploaded as it is now, in place of an upload that has not yet begun."""
        if self._is_taken:  # Then it is not current either.
            return
        try:
            stage = self._staged()
        except OSError as error:
            _LOG.warning("The run could not be prepared for its upload: %s", error)
            stage = None
        with self._guard:
            skipped, self._waiting, self.is_current = self._waiting, stage, False
            self._is_whole = stage is not None
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()
        if skipped:
            shutil.rmtree(skipped, ignore_errors=True)

    def _wait(self) -> None:
        """Let the uploads end, and say so if they leave the copy behind."""
        self._failures = 0
        self._ending.set()
        if thread := self._thread:
            thread.join(_QUIET_SECONDS)
            if thread.is_alive():
                _LOG.info("Finishing the upload to %s.", self.shown)
                thread.join()
        self._ending.clear()
        if not self.is_current:
            _LOG.error(
                "The upload to %s failed, so that copy is behind %s. Keep this folder, and run the "
                "same command again to upload it.",
                *(self.shown, self._folder),
            )

    def _staged(self) -> Path:
        """The run's files in a folder that training leaves alone. Arrays are linked, not copied."""
        stage, names = self._new_stage(), stores.run_files(self._folder)
        for name in sorted(names):
            if stores.is_superseded(name, names):
                continue
            for parent in reversed(Path(name).parents[:-1]):
                (stage / parent).mkdir((self._folder / parent).stat().st_mode, exist_ok=True)
            try:
                (os.link if _is_fixed(name) else shutil.copy2)(self._folder / name, stage / name)
            except OSError:  # Not every file system has hard links.
                shutil.copy2(self._folder / name, stage / name)
        return stage

    def _new_stage(self) -> Path:
        own = f"{_STAGE}{self._token.decode()[:8]}-"
        for left in self._folder.glob(f"{_STAGE}*"):
            if not left.name.startswith(own):  # By a process that was killed.
                shutil.rmtree(left, ignore_errors=True)
        return Path(tempfile.mkdtemp(prefix=own, dir=self._folder))

    def _work(self) -> None:
        while True:
            with self._guard:
                stage, self._waiting = self._waiting, None
                if stage is None:
                    self._thread = None
                    return
            is_sent = self._retry(stage)
            shutil.rmtree(stage, ignore_errors=True)
            with self._guard:
                self.is_current = is_sent and self._is_whole and self._waiting is None

    def _retry(self, stage: Path) -> bool:
        """Until it is uploaded, a later one waits, or there is no hope."""
        while True:
            try:
                if self._failures:
                    self._store.connect(anew=True)
                self._claim()
                stores.copy_run(stage, self._store, lambda *file: self._send(stage, *file))
                self._failures = 0
                return True
            except _TakenOver:
                _LOG.error("Another process writes to %s now, so uploads have ended.", self.shown)
                self._is_taken = True
                return False
            except Exception as error:  # Nothing that happens here may stop training.
                _LOG.warning("An upload failed, and will be retried. %s", error)
                self._failures += 1
            pause = min(
                FIRST_PAUSE_SECONDS * 2 ** min(self._failures - 1, 10), _LONGEST_PAUSE_SECONDS
            )
            if not self._ending.is_set():
                self._ending.wait(pause)
            elif self._failures < _LAST_TRIES:
                time.sleep(pause)
            else:
                break
            if self._waiting:
                break
        return False

    def _claim(self) -> None:
        """The last process to open the copy writes to it, so one that was thought dead stops."""
        if (writer := self._present_writer()) not in (self._writer, self._token):
            raise _TakenOver
        if writer != self._token:
            self._store.write(_WRITER, self._token)

    def _present_writer(self) -> bytes | None:
        """A run that was put there by other means has no token."""
        token = self._store.read(_WRITER)
        return token or (b"" if self._store.read(manifests.FILE) else None)

    def _send(self, stage: Path, name: str, size_there: int | None) -> None:
        version = _version(stage / name)
        if self._sent.get(name) != version or size_there != version[0]:
            self._store.put(stage, name)
            self._sent[name], self._failures = version, 0

    def _note_as_sent(self) -> None:
        """Arrays from before this process are uploaded only if the copy lacks them."""
        names = filter(_is_fixed, stores.run_files(self._folder))
        self._sent = {name: _version(self._folder / name) for name in names}


def _is_fixed(name: str) -> bool:
    """Whether a file may be large, and is only ever replaced as a whole."""
    return name.endswith(".npz") or name.startswith("files/")


def _version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns
