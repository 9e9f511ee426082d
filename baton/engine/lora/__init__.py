"""LoRA adapters: reads them, and keeps track of those that are loaded."""
