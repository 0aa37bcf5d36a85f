"""Measurements on images and results."""
