"""The OpenAI-compatible front: HTTP, text, and the placing of requests on workers."""
