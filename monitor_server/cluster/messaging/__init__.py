"""The servers of one bucket reach each other through this package."""
