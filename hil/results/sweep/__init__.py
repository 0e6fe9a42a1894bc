"""A sweep directory: the journal with one line for each run, and the files that are exported from it."""
