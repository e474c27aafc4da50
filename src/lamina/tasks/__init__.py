"""What depends on the kind of target: losses, metrics, predictors and model files."""
