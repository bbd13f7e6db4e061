"""Compilation, threads, vectors, FFTs and input rules: all that knows of Numba and LLVM."""
