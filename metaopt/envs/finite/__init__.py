"""Tasks with finitely many states, all of which the agent sees."""
