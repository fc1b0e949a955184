"""Finite POMDPs: decision tasks whose state is hidden, built in or read from a file."""
