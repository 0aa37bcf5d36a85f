"""Groups of controls that do one job, from which the docks are put together."""
