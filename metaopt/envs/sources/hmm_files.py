"""Read a hidden Markov model from a JSON or NPZ file. docs/sources.md describes the format."""

import os
from pathlib import Path

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.envs.finite import mdp_files
from metaopt.envs.prediction import MAX_HORIZON
from metaopt.envs.sources.hmm import HiddenMarkov


def read(*, path: str | os.PathLike[str] | None = None, horizon: int = 32) -> HiddenMarkov:
    """The task whose `transitions`, `emissions` and `start` are in the file at `path`."""
    checks.count(1, MAX_HORIZON, horizon=horizon)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            "The task hmm needs path, a JSON or NPZ file of tables. Give --set=env.path=FILE "
            "to train, or --set=path=FILE to solve."
        )
    path = Path(path).expanduser()
    if not path.is_file():
        raise UsageError(f"There is no HMM file at {path}.")
    with mdp_files.naming(path):
        keys = ("transitions", "emissions", "start")
        entries = mdp_files.read_entries(path, keys, required=("transitions",))
        return HiddenMarkov(**entries, horizon=horizon)
