"""Reading and changing text files: the executors of Read, Edit and Write."""
