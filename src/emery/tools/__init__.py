"""Tools around a model: inspection, drawing, comparison, conversion, quantization, data files."""
