"""OpenAI's embeddings, and reranking as Jina and Cohere have it."""

import base64
from array import array
from typing import Annotated, Any, Literal, Required, TypedDict

import msgspec

from tightfit.server.apis.call import Json, encode, model_of
from tightfit.server.apis.validation import check
from tightfit.server.refusal import Refusal

Input = str | list[int]
Dimensions = Annotated[int, msgspec.Meta(ge=1)]
_Token = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class _Request(TypedDict, total=False):
    input: Required[str | list[str | _Token | list[_Token]]]
    encoding_format: Literal["float", "base64"] | None
    dimensions: Dimensions | None


class _Document(TypedDict):
    text: str


class _Ranking(TypedDict, total=False):
    query: Required[str]
    documents: list[str | _Document]
    texts: list[str]
    top_n: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None


class EmbeddingCall:
    truncates = False  # whether an input that is too long is cut, or refused
    keep_alive: float | None = None

    def __init__(self, body: Json) -> None:
        self._body, self.inputs = body, self._read(body)
        self.model, self.dimensions = model_of(body), body.get("dimensions")
        self.vectors: list[array[float]] = []
        self.tokens = 0

    def answer(self, model: str) -> bytes:
        is_packed = self._body.get("encoding_format") == "base64"
        data = [
            {
                **{"object": "embedding", "index": index},
                "embedding": base64.b64encode(each).decode() if is_packed else as_json(each),
            }
            for index, each in enumerate(self.vectors)
        ]
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return msgspec.json.encode({"model": model, "object": "list", "usage": usage, "data": data})

    def _read(self, body: Json) -> list[Input]:
        check(body, _Request)
        given: Any = body["input"]
        is_one = isinstance(given, str) or all(isinstance(each, int) for each in given)
        inputs = [given] if is_one else given
        if any(isinstance(each, int) or each == [] for each in inputs):
            raise Refusal(400, "`input` must be a text or a list of tokens, or a list of those.")
        return list(inputs)


def as_json(vector: "array[float]") -> msgspec.Raw:
    """Write one vector at a time, since Python's floats take eight times the room."""
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


class RerankCall:
    """With `texts` for `documents`, it has the form of Hugging Face's server instead."""

    def __init__(self, body: Json) -> None:
        check(body, _Ranking)
        if not (given := body.get("documents") or body.get("texts")):
            raise Refusal(400, "`documents` must be a list of one or more texts.")
        self._body, self.query = body, body["query"]
        self.documents: list[str] = [
            each if isinstance(each, str) else each["text"] for each in given
        ]
        self.scores: list[float] = []
        self.tokens = 0

    def answer(self, model: str) -> bytes:
        body, texts = self._body, self.documents
        best = sorted(enumerate(self.scores), key=lambda pair: -pair[1])[: body.get("top_n")]
        if "documents" not in body:
            return encode(
                [
                    {"index": index, "score": score}
                    | ({"text": texts[index]} if body.get("return_text") else {})
                    for index, score in best
                ]
            )
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": texts[index]}} if body.get("return_documents") else {})
            for index, score in best
        ]
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return encode({"model": model, "object": "list", "usage": usage, "results": results})
