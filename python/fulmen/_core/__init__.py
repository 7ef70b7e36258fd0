"""What every operation is built on: arrays, argument checks and the call into the extension."""
