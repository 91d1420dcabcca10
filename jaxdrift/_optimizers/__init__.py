"""The built-in optimisers, which change how a learner's step reaches the weights."""
