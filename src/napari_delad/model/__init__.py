"""The imaging model: operators, data terms, priors, noise and the validity mask."""
