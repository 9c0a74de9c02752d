"""The family `jobs`: a training step of a language model, as people run it."""
