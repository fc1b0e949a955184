"""The optima of prediction and bandit tasks whose hidden parameter is drawn once an episode."""
