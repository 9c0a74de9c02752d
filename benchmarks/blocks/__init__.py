"""The families of the loss, the MLP and the experts."""
