"""The role that reads prompts and sends their KV on."""
