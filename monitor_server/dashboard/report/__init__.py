"""A run's page as one HTML file, which opens with no server and no network."""
