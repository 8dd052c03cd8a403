"""What the servers of one store say to each other. A lone server has a bus of its own."""
