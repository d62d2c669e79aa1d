"""The only readers of NVML, JAX, PyTorch and the operating system."""

DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
