"""The search for a decoder's tokens, as a NumPy step that calls the decoder's body."""
