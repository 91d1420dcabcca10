"""Follows the roots of f(x, p) = 0 as p varies. It runs in NumPy, and knows no model.

Read the files in this order: `symmetries.py`, `nodes.py`, `special_points.py`, `tracing.py` and
`diagram.py`. A vector z holds x, and p as its last entry.
"""
