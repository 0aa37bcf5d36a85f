"""The solvers. Each combines an operator, a data term and priors from `model`."""
