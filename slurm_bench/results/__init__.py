"""Read what a run measured, and turn it into tables, rankings, comparisons, histories, plots and the report."""
