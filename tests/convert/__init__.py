"""nn.convert, nn.revert and nn.coverage."""
