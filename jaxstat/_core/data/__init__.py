"""Rows that are sharded over devices or streamed from the host, and summaries of rows."""
