"""What ``import fmoe`` finds in a child process, which inherits its parent's search path but no import hook."""

from moecore.compat.names import replace_module

replace_module(__name__)
