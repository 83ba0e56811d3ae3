"""Real text that needs no download: Python's documentation and standard library, by the Python Software Foundation.

python -m benchmarks.text    # downloads a tokenizer, and rewrites text_ids.json
"""

import json
import platform
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypedDict

IDS_FILE = Path(__file__).with_name("text_ids.json")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 8192


class TokenizedText(TypedDict):
    text: str
    provenance: str
    credit: str
    vocab: int
    ids: list[int]


def read_ids() -> TokenizedText:
    tokenized: TokenizedText = json.loads(IDS_FILE.read_text(encoding="utf-8"))
    return tokenized


def training_text() -> bytes:
    """The help topics and the standard library's top-level modules, which come to several megabytes."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    sources = (module.read_text(encoding="utf-8", errors="replace") for module in modules)
    return _without_repeats([*topics.values(), *sources]).encode()


def _without_repeats(documents: Iterable[str]) -> str:
    """The topics share many paragraphs, which would make ids look more repetitive and leak into held-out text."""
    return "\n\n".join(dict.fromkeys(paragraph for document in documents for paragraph in document.split("\n\n")))


def _tokenize() -> TokenizedText:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    ids = tokenizer.encode(_without_repeats(topics.values()), verbose=False)
    windows = [ids[start : start + TOKENS] for start in range(0, len(ids) - TOKENS + 1, TOKENS)]
    windows.sort(key=lambda window: len(set(window)))
    return TokenizedText(
        text="Python's help topics under SmolLM2's tokenizer",
        provenance=(
            f"Written by `python -m benchmarks.text` from pydoc_data.topics of Python {platform.python_version()}, "
            f"without repeated paragraphs, tokenized by {TOKENIZER}. Its {len(windows)} windows of {TOKENS} tokens "
            f"have {len(set(windows[0]))} to {len(set(windows[-1]))} distinct ids, and this is the median one."
        ),
        credit=(
            "The text is copyright the Python Software Foundation, under the PSF License Version 2 "
            "(https://docs.python.org/3/license.html). The tokenizer is Hugging Face's, under the Apache License 2.0."
        ),
        vocab=len(tokenizer),
        ids=windows[len(windows) // 2],
    )


if __name__ == "__main__":
    fields = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in _tokenize().items())
    IDS_FILE.write_text("{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8")
