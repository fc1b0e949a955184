"""From a table as people save it to one tidy row for each trial. Nothing here needs JAX."""
