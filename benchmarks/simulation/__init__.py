"""Workers with the real scheduler, and a timing model in place of the weights."""
