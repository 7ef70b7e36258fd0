"""The operations, in the families of the C library."""
