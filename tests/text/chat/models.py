"""Chat templates as their models ship them, on tokenizers that have their special tokens.

Most of these models' repositories are gated. The `trl` package holds copies of their templates.
"""

import functools
import importlib.metadata
import re
import tempfile
from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

from jaxops import text
from tests.text.reference import PROSE

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = Path(str(importlib.metadata.distribution("trl").locate_file("trl/chat_templates")))

# Each model's begin token, and the token that ends the assistant's turn.
ENDS = {
    "llama3": ("<|begin_of_text|>", "<|eot_id|>"),
    "llama3_1": ("<|begin_of_text|>", "<|eot_id|>"),
    "qwen2_5": (None, "<|im_end|>"),
    "qwen3": (None, "<|im_end|>"),
    "gemma": ("<bos>", "<end_of_turn>"),
    "gemma3": ("<bos>", "<end_of_turn>"),
    "mistral": ("<s>", "</s>"),
    "mistral_medium_3_5": ("<s>", "</s>"),
    "smollm2": ("<|im_start|>", "<|im_end|>"),
}
_CONTROL = re.compile(r"<\|\w+\|?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]+\]")

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather, in <b>°C</b>.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Where."}},
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "abcdefghi",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Zürich"}},
}


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


WITH_A_CALL = [
    user("Is it warm?"),
    assistant("", tool_calls=[CALL]),
    {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "21 degrees"},
    assistant("Yes."),
]


def shipped(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def ends(name):
    """The variables that give the template of `name` its own special tokens."""
    return dict(zip(("bos_token", "eos_token"), ENDS[name], strict=True))


@functools.cache
def pair(kind="byte_level"):
    """Ours and `transformers`', with every model's special tokens, so that one program serves."""
    sources = "".join(map(shipped, [*ENDS, "gemma4", "glm4moe"]))
    special = {
        *_CONTROL.findall(sources),
        *(each for both in ENDS.values() for each in both if each),
    }
    reference = tokenizers.Tokenizer(models.BPE())
    if kind == "byte_level":
        reference.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        reference.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # As Mistral's: only the start of the text gets a space.
        reference.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        reference.decoder = decoders.Metaspace(prepend_scheme="first")
        reference.normalizer = tokenizers.normalizers.Lowercase()
        alphabet = [chr(code) for code in range(10, 127)]
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    reference.train_from_iterator([PROSE], trainer)
    reference.add_special_tokens(sorted(special))
    reference.add_special_tokens([tokenizers.AddedToken("<cased>", normalized=True, special=True)])
    reference.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=reference)
    with tempfile.TemporaryDirectory() as folder:
        reference.save(str(Path(folder, "tokenizer.json")))
        return text.load_tokenizer(folder, eos_token="</s>"), theirs


def learned(tokenizer, encoding):
    """For each row, the text of each run of tokens on which the assistant mask is true."""
    rows = []
    for ids, mask in zip(encoding.ids, encoding.assistant_mask, strict=True):
        runs = [ids[m.start() : m.end()] for m in re.finditer(b"\x01+", mask.tobytes())]
        rows.append(text.detokenize(tokenizer, runs, skip_special_tokens=False))
    return rows


def rows(encoding):
    return [ids[mask].tolist() for ids, mask in zip(encoding.ids, encoding.mask, strict=True)]
