"""Readers that turn users' files into model inputs: images, sound, arrays and labels."""
