"""The backend of `torch.compile`, which PyTorch finds by an entry point. It is private."""
