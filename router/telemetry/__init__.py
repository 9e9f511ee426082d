"""What a router shows of its work: metrics, timelines, traces and a log line for each request."""
