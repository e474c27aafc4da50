"""The CPU back end: passes and lowering that turn a program into a command buffer of kernel calls, and the kernels."""
