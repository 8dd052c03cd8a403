"""What runs came to, and how they are found by it. The reader and the server share it: no I/O."""
