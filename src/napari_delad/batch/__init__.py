"""From files to files: many of them, large ones, and on many machines."""
