"""Records a forward pass as a graph of PyTorch's primitive operations."""
