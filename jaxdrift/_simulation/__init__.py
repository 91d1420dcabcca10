"""The engines that simulate runs at finite N, and their random numbers."""
