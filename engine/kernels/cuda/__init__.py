"""What runs only on CUDA: the paged attention kernels, and graph capture."""
