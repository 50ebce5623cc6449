"""Read what a source tree needs in order to build."""
