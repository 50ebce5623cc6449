"""Build other projects' PyTorch extensions: one plan, which `env` prints, `run` runs under and `install` builds by."""
