"""What lies between the other families in a layer: RMSNorm, RoPE, mHC and a projection."""
