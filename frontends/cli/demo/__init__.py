"""`dawam demo`, in the terminal and on the page."""
