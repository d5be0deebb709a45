"""Binary space-partitioning trees: construction, split rules and exact search."""
