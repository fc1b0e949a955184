"""The flags with which several processes, on one host or many, train one run."""

import contextlib
from collections.abc import Iterator

from absl import flags

from metaopt._utils import checks
from metaopt._utils.checks import UsageError
from metaopt.cli.common import define_whole_number

_PEER_TIMEOUT = 10


def define_flags(args: flags.FlagValues) -> None:
    flags.DEFINE_bool(
        "distributed",
        False,
        "Join the other processes of a Slurm job or TPU pod.",
        flag_values=args,
    )
    flags.DEFINE_string(
        "cluster",
        None,
        "As --distributed, but naming the kind of cluster, such as slurm or ompi, so that JAX "
        "looks for no other.",
        flag_values=args,
    )
    flags.DEFINE_string(
        "coordinator", None, "Or join by hand: process 0's HOST:PORT.", flag_values=args
    )
    define_whole_number(args, "processes", "With --coordinator: how many processes there are.")
    define_whole_number(args, "process_id", "With --coordinator: which one this is, from 0.")
    flags.DEFINE_list(
        "local_devices",
        None,
        "The GPUs of its host that this process takes, as in 0,1. With --coordinator, it "
        "otherwise takes them all.",
        flag_values=args,
    )
    define_whole_number(
        args, "peer_timeout", "Seconds until a silent process counts as dead.", _PEER_TIMEOUT
    )


@contextlib.contextmanager
def joined(args: flags.FlagValues) -> Iterator[None]:
    """Within the block, an error in any process of the cluster ends them all."""
    if not args.coordinator and (args.processes is not None or args.process_id is not None):
        raise UsageError("--processes and --process_id need --coordinator.")
    if not (args.coordinator or args.distributed or args.cluster):
        for name in ("local_devices", "peer_timeout"):
            if args[name].present:
                raise UsageError(f"--{name} needs --distributed, --cluster or --coordinator.")
        yield
        return
    _join(args)
    from metaopt.training import hosts

    with hosts.failing_together():
        yield


def _join(args: flags.FlagValues) -> None:
    import jax

    from metaopt._utils import hardware

    if args.coordinator:
        checks.count(processes=args.processes)
        checks.count(0, args.processes - 1, process_id=args.process_id)
        host, _, port = args.coordinator.rpartition(":")
        if not (host and port.isdecimal()):
            raise UsageError(f"--coordinator must be HOST:PORT, got {args.coordinator!r}.")
    checks.count(peer_timeout=args.peer_timeout)
    if not all(number.isdecimal() for number in args.local_devices or ()):
        raise UsageError(f"--local_devices must be numbers such as 0,1, got {args.local_devices}.")
    hardware.use_all_cores()
    # That service swallows SIGTERM, which must end a process that is not yet training.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            local_device_ids=args.local_devices and [int(number) for number in args.local_devices],
            # With a coordinator there is nothing to detect, and JAX need not probe for a cloud.
            cluster_detection_method=args.cluster or ("deactivate" if args.coordinator else None),
            coordinator_bind_address=args.coordinator,  # JAX's default is every interface.
            heartbeat_timeout_seconds=args.peer_timeout,
        )
    except ValueError as error:
        raise UsageError(f"Found no cluster to join ({error}). Use --coordinator.") from error
