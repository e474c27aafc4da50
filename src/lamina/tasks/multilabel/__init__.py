"""Multi-label image classification: any number of tags for each image."""
