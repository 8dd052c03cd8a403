"""From packed rows to acknowledged frames: queue, writer, spool and sender."""
