"""Getting the answer to an input: waiting for it, giving it a type, and predicting it while no worker runs."""
