"""What all APIs share of HTTP: authentication, request bodies, connections and streaming."""
