"""The compile backend, and our operators under Inductor."""
