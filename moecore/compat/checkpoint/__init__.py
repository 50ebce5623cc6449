"""Merging and splitting Tutel's and FastMoE's per-rank files. The command is ``python -m moecore.checkpoint``."""
