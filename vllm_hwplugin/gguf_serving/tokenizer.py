"""The tokenizer and the generation defaults that a GGUF file describes."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from vllm_hwplugin.errors import Unsupported
from vllm_hwplugin.formats.gguf_file import GgufFile

# How text is split before merging. The file only names the rule, in `tokenizer.ggml.pre`.
_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACE}"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"
)
_LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
_QWEN2_NAMES = ("qwen2", "deepseek-r1-qwen")
_SPLITS: dict[str, tuple[str, ...]] = {
    "gpt-2": (_GPT2,),
    "smollm": (r"\p{N}", _GPT2),
    "tekken": (_TEKKEN,),
    **dict.fromkeys(_LLAMA3_NAMES, (_LLAMA3,)),
    **dict.fromkeys(_QWEN2_NAMES, (_QWEN2,)),
}
# These take a word that is in the vocabulary whole, and begin each text with BOS.
_WHOLE_WORDS = (*_LLAMA3_NAMES, "tekken")

_SPECIAL_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file has room for one end-of-sequence token, but chat models stop at any of these.
_END_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>")
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def _get(file: GgufFile, key: str, default: Any = None) -> Any:
    return file.metadata.get(f"tokenizer.ggml.{key}", default)


def _refusal(file: GgufFile, cause: str) -> Unsupported:
    return Unsupported(f"{file.path} {cause}; pass the original model as --tokenizer")


def build_tokenizer(file: GgufFile) -> PreTrainedTokenizerFast:
    kind, tokens = _get(file, "model"), _get(file, "tokens")
    if kind not in ("gpt2", "llama") or not tokens:
        raise _refusal(file, f"has the tokenizer {kind!r}, which is not supported")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = (_byte_level if kind == "gpt2" else _sentencepiece)(file, vocabulary)
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=token_type != TokenType.USER_DEFINED)
            for token, token_type in zip(tokens, _get(file, "token_type", ()), strict=False)
            if token_type in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    ids = {name: _get(file, f"{key}_token_id", -1) for name, key in _SPECIAL_TOKENS.items()}
    ids = {name: index for name, index in ids.items() if 0 <= index < len(tokens)}
    adds_bos = _get(file, "add_bos_token", kind == "llama" or _get(file, "pre") in _WHOLE_WORDS)
    template = ["bos"] * (adds_bos and "bos" in ids) + ["$A"]
    template += ["eos"] * (_get(file, "add_eos_token", False) and "eos" in ids)
    backend.post_processor = TemplateProcessing(
        single=template,
        special_tokens=[
            {"id": name, "ids": [index], "tokens": [tokens[index]]} for name, index in ids.items()
        ],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=file.metadata.get("tokenizer.chat_template"),
        **{f"{name}_token": tokens[index] for name, index in ids.items()},
    )


def _byte_level(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    rule = _get(file, "pre")
    if rule not in _SPLITS:
        raise _refusal(file, f"has the pre-tokenizer {rule!r}, which is not supported")
    merges = [tuple(merge.split(" ")) for merge in _get(file, "merges", ())]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=rule in _WHOLE_WORDS))
    if rule in _QWEN2_NAMES:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[rule]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int]) -> Tokenizer:
    """The file lists no merges; they follow from the tokens' scores."""
    if not _get(file, "scores"):
        raise _refusal(file, "has a SentencePiece vocabulary without scores")
    scores = dict(zip(_get(file, "tokens"), _get(file, "scores"), strict=False))
    tokenizer = Tokenizer(BPE(vocabulary, generate_merges(vocabulary, scores), byte_fallback=True))
    encode: list[Any] = [normalizers.Replace(" ", "▁")]
    decode = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if _get(file, "add_space_prefix", True):
        encode.append(normalizers.Prepend("▁"))
        decode.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(encode)
    tokenizer.decoder = decoders.Sequence(decode)
    return tokenizer


def generation_config(file: GgufFile) -> dict[str, Any]:
    ends = {_get(file, f"{name}_token_id") for name in ("eos", "eot", "eom")} - {None}
    ends |= {index for index, token in enumerate(_get(file, "tokens", ())) if token in _END_TOKENS}
    sampling = {
        name: file.metadata[f"general.sampling.{key}"]
        for key, name in _SAMPLING_KEYS.items()
        if f"general.sampling.{key}" in file.metadata
    }
    return {"eos_token_id": sorted(ends) or None, "do_sample": bool(sampling), **sampling}
