"""Hydrology, differential equations, filters, control and forecasting."""
