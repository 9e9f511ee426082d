"""The messages between processes, and the channel that carries them."""
