"""The streamed matmul, in CUDA C++ for Hopper. It reads the Triton kernel's planes, and gives its bits."""
