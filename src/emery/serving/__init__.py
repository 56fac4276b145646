"""Serve models over HTTP. Needs the extra `serve`.

A request passes through these modules:

- `_gateway` checks its key, holds it to the limits, and reports what became of it;
- its route is in `_inference` (the Open Inference Protocol) or `_openai`, and reads it;
- the model's service (`_tensor_service`, `_embedding_service` or `_language_service`) computes the
  answer in another thread, together with the other requests that are waiting.
"""

from __future__ import annotations

import typing as _typing

from emery.serving._settings import Settings as _Settings
from emery.serving._settings import check_packages as _check_packages

if _typing.TYPE_CHECKING:
    from collections.abc import Mapping

    from starlette.applications import Starlette

    from emery.serving._models import ModelOrSource

__all__ = ["create_app"]


def create_app(
    models: Mapping[str, ModelOrSource],
    *,
    api_key: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    weights: str | None = None,
    context: int | None = None,
    max_queue: int = _Settings.max_queue,
    max_body_mb: float = _Settings.max_body_mb,
    max_memory_mb: float = _Settings.max_memory_mb,
    timeout: float = _Settings.timeout,
) -> Starlette:
    """Load models and warm them up, and return the ASGI application that serves them.

    Args:
        models: by the name that clients use, a source or a `Model`, `LanguageModel` or `Embedder`.
        api_key: the bearer token that every route but health needs. By default, the environment
            variable `EMERY_API_KEY`, if that is set.
        threads, precision: as for `emery.load`, for the models that are given as sources.
        weights, context: as for `LanguageModel`, for the language models among those.
        max_queue: the most requests that one model may have in progress. Others get a 429.
        max_body_mb: the size of the largest request.
        max_memory_mb: the most memory that one call of a model may ask for.
        timeout: the seconds after which a request is given up.
    """
    settings = _Settings(**{name: value for name, value in locals().items() if name != "models"})
    _check_packages()
    from emery.serving._app import build_app
    from emery.serving._models import Models

    hosted = Models(models, settings)
    hosted.load()
    return build_app(hosted)
