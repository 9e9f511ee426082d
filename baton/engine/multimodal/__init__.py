"""Image inputs: the vision encoder, and where its embeddings go in a step."""
