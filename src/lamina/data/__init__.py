"""Labeled images, from files on disk to the batches that a network takes. Needs only NumPy and Pillow.

data = split(audit(open_data("photos/")).clean, seed=0)
preprocessing = Preprocessing.for_samples(data.train, size=224)
batches = Batches(data.train, preprocessing, 64, shuffle=True, augmentation=Augmentation(flip=True))
for step in range(len(batches)):
    batch = batches.batch(epoch, step)
"""

from lamina.data.augmentation import Augmentation
from lamina.data.batches import Batch, Batches
from lamina.data.dataset_audit import Audit, audit
from lamina.data.dataset_stats import Survey, survey
from lamina.data.decoding import read_image
from lamina.data.file_listing import find_images
from lamina.data.fingerprints import compute_content_digest, compute_fingerprints, match_fingerprints
from lamina.data.preprocessing import Preprocessing
from lamina.data.readers.dispatch import DataLike, open_data
from lamina.data.samples import DataSet, ImageLike, Samples
from lamina.data.validation_split import split

__all__ = [
    "Audit",
    "Augmentation",
    "Batch",
    "Batches",
    "DataLike",
    "DataSet",
    "ImageLike",
    "Preprocessing",
    "Samples",
    "Survey",
    "audit",
    "compute_content_digest",
    "compute_fingerprints",
    "find_images",
    "match_fingerprints",
    "open_data",
    "read_image",
    "split",
    "survey",
]
