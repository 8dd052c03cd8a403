"""When the server examines runs and does its other slow reading, and what it keeps of that."""
