"""Users' data as a model's inputs: images, sound, arrays and labels."""
