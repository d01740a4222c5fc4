"""embbench's own fused VBE kernels, in Triton."""
