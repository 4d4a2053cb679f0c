"""Results as tables, plots and summaries."""
