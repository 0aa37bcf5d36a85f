"""Point spread functions: simulated, cleaned and measured. A PSF's origin is index ``n // 2``."""
