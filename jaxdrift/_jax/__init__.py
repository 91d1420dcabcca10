"""What JAX lacks: programs on disk, analysis of traces, derivatives of loops, tiny products."""
