"""optimum_workflow.py FOLDER: export, save, reload and run models, as optimum's users do.

Its last line of output is JSON: each step's distance from PyTorch's result, and the engine's files.
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
import transformers
from optimum import onnxruntime as optimum
from sentence_transformers import SentenceTransformer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A short one.", "And one that is longer, so that the first is padded."]
TOKENS = torch.tensor([[1, 1, 7, 8, 9], [5, 6, 7, 8, 9]])


def distance(found, expected):
    return float(abs(found - expected).max() / abs(expected).max())


def embed(folder):
    """Export and save an embedder, and rewrite it with onnxruntime's tools where they exist."""
    expected = SentenceTransformer(EMBEDDER).encode(TEXTS)
    SentenceTransformer(EMBEDDER, backend="onnx").save_pretrained(folder)
    files = {"saved": "model.onnx"}
    if importlib.util.find_spec("onnxruntime.quantization"):
        from sentence_transformers import backend

        model = SentenceTransformer(folder, backend="onnx")
        backend.export_optimized_onnx_model(model, "O2", folder)
        backend.export_dynamic_quantized_onnx_model(model, "avx512_vnni", folder)
        files |= {"optimized": "model_O2.onnx", "quantized": "model_qint8_avx512_vnni.onnx"}
    for step, file in files.items():
        options = {"file_name": f"onnx/{file}"}
        model = SentenceTransformer(folder, backend="onnx", model_kwargs=options)
        yield step, distance(model.encode(TEXTS), expected)


def generate(folder, kind, config):
    """Search with beams on a padded batch of a small, seeded model, with IO binding and without."""
    original = getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()
    original.save_pretrained(folder)

    def logits(model):
        options = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 2, "output_logits": True}
        mask = (TOKENS != 1).long()
        found = model.generate(TOKENS, attention_mask=mask, return_dict_in_generate=True, **options)
        return torch.stack(found.logits)

    model = getattr(optimum, f"ORTModelFor{kind}").from_pretrained(folder, export=True)
    yield kind, distance(logits(model), logits(original))
    model.use_io_binding = True
    yield f"{kind}, bound", distance(logits(model), logits(original))


if __name__ == "__main__":
    torch.manual_seed(0)
    root, shared = sys.argv[1], {"vocab_size": 99, "num_attention_heads": 4, "pad_token_id": 1}
    llama = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_key_value_heads=2, **shared
    )
    t5 = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=64, num_layers=2, decoder_start_token_id=0, **shared
    )
    distances = [
        *embed(f"{root}/embedder"),
        *generate(f"{root}/llama", "CausalLM", llama),
        *generate(f"{root}/t5", "Seq2SeqLM", t5),
    ]
    mapped = [n for n in Path("/proc/self/maps").read_text().split() if "/onnxruntime/capi/" in n]
    print(json.dumps([dict(distances), mapped]))
