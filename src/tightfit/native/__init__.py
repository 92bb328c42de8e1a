"""The native library, which pages experts and computes on the CPU, and its Python handles."""
