"""``trace_nans`` keeps the inputs of a step that gave a NaN, and has the step replayed."""
