"""What prefill and decode workers share: the engine loop, the job table, router sessions and control RPCs."""
