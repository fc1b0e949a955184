"""The training loop, over seeds, devices, hosts and the runs of a study."""
