"""Model files: their format, validation and migrations."""
