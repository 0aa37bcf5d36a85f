"""Seeded scripts that make the shipped weights, from simulated scenes alone."""
