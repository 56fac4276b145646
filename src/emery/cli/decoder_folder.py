"""The folder of a decoder that optimum exported: its model, tokenizer and config files."""

import json
from pathlib import Path
from typing import Any

import emery
from emery.base.errors import list_names
from emery.text.tokenizer import Tokenizer

_MODEL_FILES = ("model.onnx", "decoder_model_merged.onnx", "onnx/model.onnx")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions")


class DecoderFolder:
    """A decoder's files. `context` is its context length in tokens, if its config has one."""

    def __init__(self, folder: Path, file: Path | None) -> None:
        if not folder.is_dir():
            raise emery.ModelError(f"{str(folder)!r} is not a folder")
        candidates = (folder / name for name in _MODEL_FILES if (folder / name).exists())
        model = folder / file if file else next(candidates, None)
        if model is None:
            raise emery.ModelError(
                f"{str(folder)!r} holds none of {list_names(_MODEL_FILES)}; "
                "name the model with --file"
            )
        self.model_path = model
        description = folder / "tokenizer.json"
        self.tokenizer = Tokenizer(_read_text(description), repr(str(description)))
        config = _read_config(folder / "config.json")
        config |= _read_config(folder / "generation_config.json")
        self.context = next((n for key in _CONTEXT_KEYS for n in _integers(config, key)), None)
        self.end_tokens = set(_integers(config, "eos_token_id"))
        self._bos_tokens = _integers(config, "bos_token_id")[:1]

    def encode(self, prompt: str) -> list[int]:
        """Tokenize a prompt. An empty one becomes the BOS token, if the model has one."""
        try:
            prompt.encode()
        except UnicodeEncodeError:
            raise emery.Error("the prompt is not text in the terminal's encoding") from None
        tokens = self.tokenizer.encode(prompt) or self._bos_tokens
        if not tokens:
            raise emery.Error("the prompt is empty, and the model has no token to start from")
        if self.context and len(tokens) > self.context:
            raise emery.LimitError(
                f"the prompt has {len(tokens)} tokens; the model takes {self.context}"
            )
        return tokens


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise emery.ModelError(f"cannot read {str(path)!r}: {error}") from None


def _read_config(path: Path) -> dict[str, Any]:
    """Read a JSON config without its null entries. A missing file is an empty config."""
    try:
        config = json.loads(_read_text(path)) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise emery.ModelError(f"{str(path)!r} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise emery.ModelError(f"{str(path)!r} must hold an object")
    return {key: value for key, value in config.items() if value is not None}


def _integers(config: dict[str, Any], key: str) -> list[int]:
    """Return a config entry, which may be absent, one integer or several, as a list."""
    given = config.get(key, [])
    listed = given if isinstance(given, list) else [given]
    if not all(type(item) is int for item in listed):
        raise emery.ModelError(f"the model's setting {key} is {given!r:.80}, not a whole number")
    return listed
