"""What the server computes for the pages. It only reads runs."""
