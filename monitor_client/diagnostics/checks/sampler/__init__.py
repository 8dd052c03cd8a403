"""The checks of a sampler, which look at each series of draws in the run."""
