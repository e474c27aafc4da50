"""Native kernels. Images are channels-last, and offsets count floats.

A kernel has three stages: a prologue that packs an input tile into scratch (`input_tiles`), the computation (usually
`gemm`), and an `epilogue` on each finished output tile.

The contract of every kernel:
- It may read up to `storage.OVERREAD_BYTES` past a value, but writes only inside its outputs and its scratch.
- Scratch is written in whole vectors, in ascending order, so the next pixel overwrites the tail overrun of a pixel.
- The result of a task does not depend on the thread that runs it.
"""
