"""Processes, files, ELF and GPU architectures: the tools that every other layer is built with."""
