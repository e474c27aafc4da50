"""PyTorch's flag for matrix products on a GPU."""


class _Matmul:
    allow_tf32 = False  # lets float32 operands be rounded to 10 bits of mantissa


matmul = _Matmul()
