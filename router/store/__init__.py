"""Storage that all routers share, for responses, video jobs and generated media files."""
