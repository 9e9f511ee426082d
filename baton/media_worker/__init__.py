"""The workers for images, audio and video. Only `settings` and `worker` can be imported without the `media` extra."""
