"""What the sandbox needs to know about git: where its files are, and which of its settings can run a program."""
