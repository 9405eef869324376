"""What is kept of earlier requests: the books of pages and snapshots, and their folder on disk."""
