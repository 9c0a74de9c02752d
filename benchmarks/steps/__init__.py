"""The families of whole training steps."""
