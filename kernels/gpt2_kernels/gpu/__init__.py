"""The Triton kernels. Each module holds kernels and the functions that launch them."""
