"""Gaussian averages, in closed form and by quadrature. They know no model."""
