"""Images, sound and video. The router only passes their bytes on; workers decode them."""
