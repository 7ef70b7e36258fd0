"""What `fulmen bench` runs. Unlike the rest of the package, it needs PyTorch."""
