"""What TensorFlow's operators mean, in terms of the IR's. Other formats inherit them."""
