"""How the servers of one bucket reach each other."""
