"""Tables of errors against fp64."""
