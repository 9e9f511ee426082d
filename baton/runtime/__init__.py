"""What every process needs: flags, logs, health probes, sandboxes, start-up and shutdown."""
