"""What each release stored, which must still open."""
