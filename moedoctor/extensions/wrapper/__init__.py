"""The wrapper that stands before nvcc, the host compilers and ninja while `install` builds a project.

It sees every command whatever the build system is, and repairs those that need it. A build starts it once for each
command, so all but `folder` import only the standard library.
"""
