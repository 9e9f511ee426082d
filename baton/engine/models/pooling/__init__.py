"""Models that give embeddings or scores. Their forward pass returns a hidden state for every token."""
