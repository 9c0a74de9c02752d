"""Programs that use torch_ext. Run them from the root, as in `python -m examples.train_gpt`."""
