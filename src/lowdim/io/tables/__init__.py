"""Table readers and writers: an adapter for each format, and their shared inference."""
