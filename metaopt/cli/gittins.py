"""Compute a Gittins index, or without --state a table of them, to within 1e-5.

A Bernoulli state is ALPHA,BETA. A Gaussian state is N, for posterior mean 0, posterior variance
1/N and observation variance 1.
"""

from absl import flags

from metaopt._utils import checks
from metaopt.cli.common import Output, define_whole_number, number, required, table

_STATES = {"bernoulli": ("alpha", "beta"), "gaussian": ("n",)}


def define_flags(args: flags.FlagValues) -> None:
    flags.DEFINE_string("family", "bernoulli", "bernoulli or gaussian.", flag_values=args)
    flags.DEFINE_string("state", None, "ALPHA,BETA or N.", flag_values=args)
    flags.DEFINE_float("discount", 0.95, "From 0 to 0.999.", flag_values=args)
    define_whole_number(args, "size", "The table's largest ALPHA and BETA, or N.", default=10)


def run(args: flags.FlagValues) -> Output:
    family, discount = required(args, "family"), args.discount
    checks.choice("family", family, _STATES)
    from metaopt.bayes import gittins

    data = {"family": family, "discount": discount}
    if args.state is not None:
        if args["size"].present:
            raise checks.UsageError("Give --state for one index or --size for a table, not both.")
        state = _parse_state(args.state, _STATES[family])
        if family == "bernoulli":
            index = float(gittins.bernoulli_index(state[0], state[1], discount))
        else:
            index = float(gittins.gaussian_table(state[0], discount, 1)[0])
        return Output(data | {"state": state, "index": index}, number(index, 6))

    if family == "bernoulli":
        indices = gittins.bernoulli_table(1, 1, discount, args.size)
        header = ["alpha \\ beta", *map(str, range(1, args.size + 1))]
    else:
        indices, header = gittins.gaussian_table(1, discount, args.size), ["n", "index"]
    rows = [[count, *row.reshape(-1)] for count, row in enumerate(indices, 1)]
    return Output(data | {"index": indices}, table(header, rows))


def _parse_state(text: str, names: tuple[str, ...]) -> list[float]:
    try:
        state = dict(zip(names, map(float, text.split(",")), strict=True))
    except ValueError:
        raise checks.UsageError(
            f"--state must be {','.join(names).upper()}, got {text!r}."
        ) from None
    checks.positive(**state)
    return list(state.values())
