"""Readers of tables and directory layouts. They act on an inference only where the data leaves one reading."""
