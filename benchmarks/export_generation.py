"""Convert a model with onnxruntime's converters, which put the search for tokens in the graph.

Usage: python export_generation.py NAME PATH, in the environment that the catalog makes for it.
"""

import os
import sys
import tempfile
from pathlib import Path

import onnx
from huggingface_hub.constants import HF_HUB_CACHE
from onnxruntime.transformers import convert_generation
from transformers import GPT2PreTrainedModel

_GPT2 = "-m distilbert/distilgpt2"
_T5 = "-m google-t5/t5-small --model_type t5 --output_sequences_scores"
_ARGUMENTS = {
    "distilgpt2-greedy": f"{_GPT2} --num_beams 1",
    "distilgpt2-beams": f"{_GPT2} --output_sequences_scores --no_repeat_ngram_size 3",
    "t5-small-beams": _T5,
    "t5-small-beams-init": f"{_T5} --encoder_decoder_init",
    "whisper-tiny-beams": "-m openai/whisper-tiny --optimize_onnx --use_external_data_format "
    "--use_forced_decoder_ids --use_logits_processor --output_sequence_scores",
}


def _convert_whisper(arguments: list[str]) -> Path:
    from onnxruntime.transformers.models.whisper import convert_to_onnx

    # Its own check of the result would install a package and download a data set.
    convert_to_onnx.WhisperHelper.verify_onnx = lambda *_, **__: 0
    convert_to_onnx.main([*arguments, "--output", "converted"])
    return next(Path().rglob("*_beamsearch.onnx"))


def _convert_text_model(arguments: list[str]) -> Path:
    # The converter's opset lacks PyTorch's fused attention, and onnxruntime has the fused
    # RelativePositionBias only for GPUs.
    GPT2PreTrainedModel._supports_sdpa = False
    sys.modules["onnx_model_t5"].FusionRelativePositionBiasBlock.apply = lambda _: None
    convert_generation.test_gpt_model = convert_generation.test_t5_model = lambda *_, **__: None
    convert_generation.main([*arguments, "--output", str(written := Path("model.onnx").resolve())])
    return written


def main(name: str, path: Path) -> None:
    arguments = [*_ARGUMENTS[name].split(), "--cache_dir", HF_HUB_CACHE]
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        os.chdir(scratch)
        written = (_convert_whisper if "whisper" in name else _convert_text_model)(arguments)
        path.write_bytes(onnx.load(written).SerializeToString())


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
