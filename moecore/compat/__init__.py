"""Tutel's and FastMoE's interfaces and checkpoints, on moecore. See docs/migrating.md."""

from moecore.compat import fastmoe, tutel
from moecore.compat.names import install

__all__ = ["fastmoe", "install", "tutel"]
