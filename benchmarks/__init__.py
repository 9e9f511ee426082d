"""The load generator, the simulator, and the scripts that measure Baton's throughput, latency and memory."""
