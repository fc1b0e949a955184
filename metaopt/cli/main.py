"""`metaopt COMMAND ...`, and the absl program behind each script in launch/.

A command is a module with a docstring, `define_flags(args)` and `run(args) -> Output`. It
imports JAX only inside `run`, so that help and the refusal of a misspelt name come at once.
"""

import atexit
import gc
import importlib
import inspect
import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from absl import app, flags

from metaopt._utils.addresses import without_credentials
from metaopt._utils.checks import UsageError, unknown
from metaopt._utils.files import to_json
from metaopt.cli.common import Output
from metaopt.cli.compilation_cache import cache_compiled_programs
from metaopt.training.signals import Interrupted

COMMANDS = {
    "list": "Show the built-in experiments, the tasks and the studies.",
    "train": "Train an experiment, or resume it.",
    "evaluate": "Score a run on fresh episodes.",
    "report": "Turn run folders into an HTML report.",
    "export": "Write a trained policy for use without metaopt.",
    "study": "Run a set of experiments, with one joint report.",
    "solve": "Show what the optimal agent and the classic players achieve on a task.",
    "score": "Score bandit choices that were recorded elsewhere.",
    "gittins": "Compute a Gittins index, or a table of them.",
    "bound": "Show the AIS bounds of a finite MDP beside the true loss of value.",
}
_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort"}
_HELP_WIDTH = 100


def main(argv: Sequence[str] | None = None) -> NoReturn:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] in {"help", *_HELP_FLAGS}:
        listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
        print(f"usage: metaopt COMMAND [--help] [--json] [flags]\n\n{listing}")
        sys.exit(0 if argv else 2)
    launch(argv[0], argv[1:])


def collect_garbage_rarely() -> None:
    """Importing and tracing make millions of objects that live on, so collecting them is wasted."""
    gc.set_threshold(200_000, 20, 100)


def launch(command: str, argv: Sequence[str] | None = None) -> NoReturn:
    """Run one command as an absl program, and exit."""
    argv = sys.argv[1:] if argv is None else argv
    collect_garbage_rarely()
    atexit.register(gc.freeze)
    app.run(lambda _: _report_status(command, argv), argv=[f"metaopt {command}"])
    raise AssertionError("absl's app.run always exits")


def execute(command: str, argv: Sequence[str]) -> str:
    """Run one command in this process, and return what it has to print."""
    if command not in COMMANDS:
        raise unknown("command", command, COMMANDS)
    module = importlib.import_module(f"metaopt.cli.{command}")
    args = flags.FlagValues()
    args.set_gnu_getopt()
    flags.DEFINE_bool("json", False, "Print one JSON object and nothing else.", flag_values=args)
    module.define_flags(args)
    if _HELP_FLAGS.intersection(argv):
        return f"usage: metaopt {command} [flags]\n\n{inspect.getdoc(module)}\n\n{_flag_help(args)}"
    _parse(args, command, argv)
    output: Output = module.run(args)
    return to_json(output.data) if args.json else output.text


def _flag_help(args: flags.FlagValues) -> str:
    indent = max(map(len, args)) + 6
    entries = []
    for name in sorted(args):
        flag = args[name]
        # absl ends a repeatable flag's help with a second line of its own.
        text = flag.help.splitlines()[0].rstrip(";")
        if flag.default not in (None, []) and flag.default is not False:
            text += f" Default: {flag.default}."
        entries.append(
            textwrap.fill(
                text,
                _HELP_WIDTH,
                initial_indent=f"  --{name}".ljust(indent),
                subsequent_indent=" " * indent,
                break_on_hyphens=False,
            )
        )
    return "\n".join(entries)


def _parse(args: flags.FlagValues, command: str, argv: Sequence[str]) -> None:
    try:
        extra = args([command, *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        if "preset" in args and error.flagname == "debug":
            raise UsageError("Unknown flag '--debug'. Did you mean --preset=debug?") from error
        raise unknown("flag", f"--{error.flagname}", [f"--{name}" for name in args]) from error
    except flags.Error as error:
        raise UsageError(str(error)) from error
    if extra:
        shown = without_credentials(extra[0])
        raise UsageError(f"Unexpected argument {shown!r}. Write flags as --name=value.")


def _report_status(command: str, argv: Sequence[str]) -> int:
    logger = logging.getLogger("metaopt")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.getLogger().setLevel(logging.WARNING)
    cache_compiled_programs()
    # Standard output is kept for the answer, whatever a user's task or a C library prints.
    answer = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    try:
        with answer:
            print(execute(command, argv), file=answer)
    except (UsageError, OSError) as error:
        print(f"metaopt {command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interruption:
        print(f"metaopt {command}: {str(interruption) or 'Interrupted.'}", file=sys.stderr)
        return interruption.exit_status if isinstance(interruption, Interrupted) else 130
    return 0
