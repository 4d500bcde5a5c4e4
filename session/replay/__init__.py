"""Going over a recorded session again, with no I/O. `dawam.backtests` does the reading and the asking."""
