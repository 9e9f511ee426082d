"""The roles for images, sound and video. Only `settings` may be imported without the `media` extra."""
