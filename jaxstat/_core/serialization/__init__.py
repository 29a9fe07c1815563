"""Saved files: the schema, the codec and the migration of old formats."""
