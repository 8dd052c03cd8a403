"""``watch`` records the carry of a loop in code that cannot be edited."""
