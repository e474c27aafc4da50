"""Makes the sample of MNIST that the package embeds: python tools/make_digits.py FOLDER_OF_IDX_FILES"""

import gzip
import sys

import numpy as np

from lamina.data import open_data
from lamina.data.readers.dispatch import DIGITS_DIRECTORY


def write_idx(name, array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    (DIGITS_DIRECTORY / name).write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes(), mtime=0))


def main(directory):
    mnist = open_data(directory)
    for prefix, part, per_digit in (("train", mnist.train, 1000), ("t10k", mnist.test, 200)):
        rows = np.sort(np.concatenate([np.flatnonzero(part.labels == digit)[:per_digit] for digit in range(10)]))
        write_idx(f"{prefix}-images-idx3-ubyte.gz", part.source[rows, :, :, 0])
        write_idx(f"{prefix}-labels-idx1-ubyte.gz", part.labels[rows])


if __name__ == "__main__":
    main(sys.argv[1])
