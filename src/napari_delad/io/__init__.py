"""Reading and writing images and recipes."""
