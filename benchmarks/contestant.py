"""A contestant's processes, which sleep between their turns."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks.versions import environment_for
from benchmarks.workloads import Entry
from metaopt._utils.hardware import usable_cores

_CORES_TO_SHARE_SET_UP = 12


class Contestant:
    """Building one starts it."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.rates, self.peak_bytes = entry, list[float](), 0
        shares = [entry.arguments]
        if entry.arrangement == "per_core":
            seeds = entry.arguments["seeds"]
            count = min(seeds, usable_cores())
            shares = [{"seeds": len(range(index, seeds, count))} for index in range(count)]
        environment = (environment_for(entry.code) if entry.code else os.environ) | {
            "OMP_NUM_THREADS": str(usable_cores() // len(shares)),
            "JAX_ENABLE_COMPILATION_CACHE": "false",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Contestants share a GPU.
        }
        self._processes = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", entry.builder, json.dumps(arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=entry.code,
                env=environment,
                text=True,
            )
            for arguments in shares
        ]

    @functools.cached_property
    def _first(self) -> list[dict[str, Any]]:
        return self._answers()

    def wait_until_ready(self) -> str | None:
        """Returns the name of a package that it lacks, if any."""
        return self._first[0].get("missing")

    def take_turn(self, seconds: float) -> None:
        for process in self._processes:
            print(seconds, file=process.stdin, flush=True)
        self.rates.append(sum(answer["rate"] for answer in self._answers()))

    def close(self) -> None:
        for process in self._processes:
            process.communicate()

    def summary(self) -> dict[str, Any]:
        median = statistics.median(self.rates)
        first_work = sum(answer["first_units"] for answer in self._first) / median
        flops = self._first[0]["flops"]
        return {
            "label": self.entry.label,
            "rates": self.rates,
            "median": median,
            "compile_seconds": max(0.0, max(a["first_seconds"] for a in self._first) - first_work),
            "peak_bytes": self.peak_bytes,
            "flops_per_second": flops and flops * median,
        }

    def _answers(self) -> list[dict[str, Any]]:
        lines = [process.stdout.readline() for process in self._processes if process.stdout]
        if not all(lines):
            raise RuntimeError(f"{self.entry.label} ({self.entry.builder}) failed: see above.")
        answers = [json.loads(line) for line in lines]
        self.peak_bytes = sum(answer["peak_bytes"] for answer in answers)
        return answers


def alternate(entries: Sequence[Entry], rounds: int, seconds: float) -> list[dict[str, Any]]:
    """The summary of each contestant that is installed, after they have taken turns."""
    with contextlib.ExitStack() as stack:
        started = []
        for entry in entries:
            started.append(stack.enter_context(contextlib.closing(Contestant(entry))))
            if usable_cores() < _CORES_TO_SHARE_SET_UP:
                started[-1].wait_until_ready()
        for one in started:
            if (missing := one.wait_until_ready()) and one.entry.rival:
                sys.exit(f"{missing} is not installed. scripts/benchmark installs the peers.")
        present = [one for one in started if not one.wait_until_ready()]
        for _ in range(rounds):
            for one in present:
                one.take_turn(seconds)
        return [one.summary() | {"rival": one.entry.rival} for one in present]
