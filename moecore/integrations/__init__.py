"""What lets other libraries, and functions over any model, work with moecore's experts."""
