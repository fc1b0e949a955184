"""The exact predictors of the sources in `metaopt.envs.sources`, and simple references."""
