"""The part of `torch.fx` that model sources use outside a trace."""

__all__ = ["wrap"]


def wrap[Target](fn_or_name: Target) -> Target:
    """Its argument. In PyTorch it marks a leaf function for symbolic tracing, which lamina does not have."""
    return fn_or_name
