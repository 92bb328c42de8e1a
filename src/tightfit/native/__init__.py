"""The native library, which pages experts and computes on the CPU, and its Python handles."""

# The build reads this file before tightfit is installed, so it must import nothing.
ENTRY_POINTS = ("ggml_backend_init", "tightfit_attach", "tightfit_has_kernels")
