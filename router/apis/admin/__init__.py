"""The routes for operators: health, metrics, inspection and weight updates."""
