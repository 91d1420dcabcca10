"""The contracts of a model and of its parts, the state, and the flow that they give."""
