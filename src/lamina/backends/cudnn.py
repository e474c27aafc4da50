"""PyTorch's flags for convolutions on a GPU. They have no effect on the CPU."""

allow_tf32 = False  # unlike in PyTorch, float32 means float32 unless this is set
deterministic = False  # requests bitwise reproducible results, at some cost in speed
enabled = benchmark = True  # XLA always uses cuDNN and times its algorithms, regardless of these flags
