"""DELAD's self-supervised loss, and its minimisation on an image that is already restored."""
