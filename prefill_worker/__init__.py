"""The prefill half of disaggregated serving: its role, the KV sender, prompt logprobs and image embeddings."""
