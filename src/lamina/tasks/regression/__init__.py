"""Image regression: one or several numbers for each image."""
