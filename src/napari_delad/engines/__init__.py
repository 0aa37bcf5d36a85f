"""The restoration methods. Each is a generator of `Iterate` records."""
