"""The fused CUDA engine. `engine` takes the calls, `choice` picks a plan, and `plans` launch the kernels in csrc/.

CuPy is imported when `gpu.Gpu` is first made, and reached only through that.
"""
