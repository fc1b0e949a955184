"""The families of distributions in which agents predict. Each is one class.

The built-in heads are those of section B.2 of Mikulik et al.'s supplement.
"""

from metaopt.families.base import Family
from metaopt.families.continuous import Lomax, Normal
from metaopt.families.discrete import Bernoulli, Categorical

# The names that `Spec.forecast` takes in place of a family, and that run folders store.
NAMED: dict[str, Family] = {
    "bernoulli": Bernoulli(),
    "categorical": Categorical(),
    "normal": Normal(),
    "lomax": Lomax(),
}
