"""The commands that run a worker or a web server, and the one that checks what those need."""
