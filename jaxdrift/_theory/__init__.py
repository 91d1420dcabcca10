"""The theory for N → ∞: learning curves, fixed points, and the fluctuations around them."""
