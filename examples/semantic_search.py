"""Semantic search with MiniLM: python examples/semantic_search.py "your question"

Needs the extra `examples`. The first run downloads the model (90 MB).
"""

import sys

import numpy as np
from tokenizers import Tokenizer

import emery

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
DOCUMENTS = [
    "Let the dough rise overnight, then bake it in a very hot oven.",
    "The central bank raised interest rates to slow inflation.",
    "A flat tire can be patched with a rubber square and some glue.",
    "Whales find each other over great distances by singing.",
    "Restart the router if the connection keeps dropping.",
]

model = emery.load(f"hf://{REPOSITORY}/onnx/model.onnx")
tokenizer = Tokenizer.from_pretrained(REPOSITORY)
if hasattr(tokenizer, "compile"):  # As it has from release 1.0.
    tokenizer = tokenizer.compile()


def embed(texts: list[str]) -> np.ndarray:
    """Return a unit vector for each text: the normalized mean of its tokens' hidden states."""
    batch = tokenizer.encode_batch(texts)  # This repository's file pads them to one length.
    ids = np.array([item.ids for item in batch])
    mask = np.array([item.attention_mask for item in batch])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sums = (model.run(feeds)["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


question = " ".join(sys.argv[1:]) or "My wifi is unreliable"
scores = embed(DOCUMENTS) @ embed([question])[0]
print(question)
for index in np.argsort(-scores):
    print(f"  {scores[index]:5.2f}  {DOCUMENTS[index]}")
