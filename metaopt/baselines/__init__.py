"""DeepMDP, PlaNet, Dreamer and VariBAD, with which Patil et al. compare their method."""
