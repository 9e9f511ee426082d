"""The routes for operators: health, metrics, inspection, weight updates and the web page."""
