"""All the I/O of a worker."""
