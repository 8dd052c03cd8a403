"""``buffered``: loops rewritten to gather rows on the device and send them in blocks."""
