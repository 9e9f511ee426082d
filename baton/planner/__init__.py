"""The autoscaler: it sizes the prefill and decode pools from what the workers measure."""
