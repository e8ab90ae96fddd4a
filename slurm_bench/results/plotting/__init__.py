"""Draw results with plotly."""
