"""Writing the fused form: packed weights, and the graph of our own operators that reads them."""
