"""Who may use the server, and the page on which a browser enters its token."""
