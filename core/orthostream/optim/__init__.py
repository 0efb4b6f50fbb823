"""How θ is updated: the paper's Algorithm 1 in `sgd`, its Algorithm 2 in `orthogonalized_gradient`, and `newton`."""
