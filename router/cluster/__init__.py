"""The workers as a router sees them, and each job's way through them."""
