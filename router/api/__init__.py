"""HTTP: routes, request bodies and replies."""
