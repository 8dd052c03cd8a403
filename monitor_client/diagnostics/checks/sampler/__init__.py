"""These checks look at each series of draws in a run."""
