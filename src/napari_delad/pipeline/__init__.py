"""A run: open, resolve the settings, calibrate, solve each tile, write. Start at `run.run`."""
