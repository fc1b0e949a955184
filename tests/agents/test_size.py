import jax
import pytest

import metaopt
from metaopt.agents.size import AgentSize
from metaopt.runs.named_arrays import stacked


@pytest.mark.parametrize(("changes", "width"), [({}, None), ({"network.encoder_layers": 1}, 32)])
def test_a_width_is_stated_only_if_some_layer_has_it(changes, width):
    learner = metaopt.make_learner("pendulum/ppo_fast", changes)
    shapes = jax.eval_shape(lambda key: learner.params(learner.init(key)), jax.random.key(0))
    size = AgentSize.of(learner.agent, stacked(shapes, 1))
    assert size.width == width and ("width" in str(size)) == bool(width)
