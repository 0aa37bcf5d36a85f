"""From an image and a recipe to a result: axes, background, scaling, PSF, engine."""
