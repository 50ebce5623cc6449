"""Read the interpreter, torch, toolkits, compilers, driver and resources of this machine."""
