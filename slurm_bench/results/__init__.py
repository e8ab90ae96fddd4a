"""What was measured: metric definitions, tables, comparisons, plots and the report."""
