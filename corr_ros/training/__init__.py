"""The training loop, and the data and losses of each network."""
