"""Checks of arguments and tables, the host's cores and memory, and atomic files."""
