"""The router's observability: metrics, request timelines, OpenTelemetry traces and a log line for each request."""
