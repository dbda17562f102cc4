"""The PyTorch front end: a `torch.compile` back end, and an importer of exported programs."""
