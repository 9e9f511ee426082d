"""The APIs. Each one only parses its requests and renders its replies."""
