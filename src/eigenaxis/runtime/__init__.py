"""Threads, BLAS thread limits, CPU and memory limits, and fork and interrupt safety."""
