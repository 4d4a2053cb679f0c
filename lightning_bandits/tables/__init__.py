"""Reading tables as people save them, and turning their columns into numbers."""
