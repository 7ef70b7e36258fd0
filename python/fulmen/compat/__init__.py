"""Other libraries' functions on Fulmen's kernels. These modules need PyTorch."""
