"""A server shows a run that another one writes by following that one's ledger."""
