"""Model selection: the search over candidates, and the evidence."""
