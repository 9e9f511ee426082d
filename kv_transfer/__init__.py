"""KV cache transfer between workers. It moves blocks as opaque bytes, and knows nothing of models.

- `interface.py` defines a transport, and `messages.py` what goes over its connections.
- `zeromq.py` is the default transport, and `nccl.py` adds device-to-device payloads to it.
- `secure.py` and `cipher.py` authenticate and encrypt connections in a cluster that has a secret.
"""
