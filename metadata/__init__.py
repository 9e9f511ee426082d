"""Who is alive, and what they serve."""
