"""How runs begin and end: opening and closing them, and the end of the process."""
