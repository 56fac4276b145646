"""Text generation with decoder models, for `emery generate`. Nothing here is public yet."""
