"""The layers, one family per file. Each holds its options and parameters, and calls one function."""
