"""Reading and writing images and recipes."""

MOST_STORED_PIXELS = 2**38
"""Of an image that is read a part at a time."""
