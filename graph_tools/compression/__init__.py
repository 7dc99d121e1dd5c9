"""Making weights smaller, and laying them out as the kernels read them."""
