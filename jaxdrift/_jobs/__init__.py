"""`simulate` and `sample`, and how runs and sweeps are divided, distributed and checkpointed."""
