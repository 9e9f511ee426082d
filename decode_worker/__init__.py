"""The decode half of disaggregated serving: its role, the KV receiver, pacing of local prefill, and migration."""
