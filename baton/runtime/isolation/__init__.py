"""Where work runs whose cost a client chooses, so that it harms no other client."""
