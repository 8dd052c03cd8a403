"""The pages about many runs: the list, its groups, and the comparison."""
