"""What the worker roles share: the engine loop, the control socket, sending and receiving KV."""
