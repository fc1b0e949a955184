"""Continuous control. MuJoCo is imported only when one of its tasks is built."""
