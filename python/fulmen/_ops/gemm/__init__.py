"""Block-scaled GEMM."""
