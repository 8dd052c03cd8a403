"""``buffered`` rewrites loops to gather their rows on the device and send them in blocks."""
