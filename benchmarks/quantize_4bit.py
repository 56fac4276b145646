"""Quantize a model's MatMul weights to 4 bits with onnxruntime: `quantize_4bit.py IN OUT`."""

import sys

import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

source, destination = sys.argv[1:]
quantizer = MatMulNBitsQuantizer(
    onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4
)
quantizer.process()
onnx.save(quantizer.model.model, destination)
