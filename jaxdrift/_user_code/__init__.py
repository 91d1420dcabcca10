"""Checks of a user's functions, learners and parts. Begin at `admission.py`."""
