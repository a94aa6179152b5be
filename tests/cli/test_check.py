import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.formats import samples
from tests.formats.samples import LONG, MODELS, SHORT, YARN, write_gguf, write_json
from vllm_hwplugin.formats.json_file import MAX_JSON_BYTES


@pytest.fixture
def check(run_command, tmp_path):
    def run(file, model, *options):
        if isinstance(file, dict):
            file = write_json(tmp_path / "file.json", file)
        write_json(tmp_path / "model/config.json", MODELS[model])
        return run_command("check", file, "--model", tmp_path / "model", *options)

    return run


def fixes(result):
    return {fix["key"]: fix["value"] for fix in result.report["fixes"]}


def apply_fixes(content, result):
    content = json.loads(json.dumps(content))
    for key, value in fixes(result).items():
        *parents, last = key.split(".")
        place = content
        for parent in parents:
            place = place.setdefault(parent, {})
        if value is None:
            del place[last]
        else:
            place[last] = value
    return content


def genie(theta, scaling=None, *, flat=False, pairs=64, context=4096, top="dialog"):
    backend, model = {"kv-dim": 128}, {}
    if flat:
        backend |= {"pos-id-dim": pairs, "rope-theta": theta}
    else:
        encoding = {"type": "rope", "rope-dim": pairs, "rope-theta": theta}
        model["positional-encoding"] = encoding | ({"rope-scaling": scaling} if scaling else {})
    engine = {"backend": {"type": "QnnHtp", "QnnHtp": backend}, "model": model}
    return {top: {"type": "ssd-q1", "context": {"size": context}, "engine": engine}}


def dashed(block, **changes):
    return {key.replace("_", "-"): value for key, value in (block | changes).items()}


LONGROPE = dashed(
    {"rope_type": "longrope", "factor": 32, "original_max_position_embeddings": 4096},
    short_factor=SHORT,
    long_factor=LONG,
)
INFINITY = {"__float__": "Infinity"}
ENCODING = "dialog.engine.model.positional-encoding"


@pytest.mark.parametrize(
    ("model", "content"),
    [
        ("llama3", genie(500000, flat=True)),
        ("llama3", genie(5e5, top="text-generator")),
        ("llama3.2", genie(500000, dashed(samples.LLAMA3_SCALING))),
        ("phi", genie(10000, LONGROPE, context=8192)),
        ("qwen2-vl", genie(1e6, {"rope-type": "qwen2vl-mrope", "mrope-section": [16, 24, 24]})),
        ("qwen3-vl", genie(5e6, {"rope-type": "qwen3vl-mrope", "mrope-section": [24, 20, 20]})),
        *((name, content) for name, content in MODELS.items() if name != "gpt2"),
        ("yarn", samples.config("qwen3", None, 131072, rope_parameters=YARN | {"rope_theta": 1e6})),
    ],
)
def test_right_json_passes(check, model, content):
    result = check(content, model, "--json")
    assert (result.report["verdict"], result.exit_code) == ("match", 0), result.stdout


@pytest.mark.parametrize(
    ("model", "content", "key", "value"),
    [
        ("llama3", genie(10000, flat=True), "dialog.engine.backend.QnnHtp.rope-theta", 500000),
        ("mistral", genie(10000), f"{ENCODING}.rope-theta", 1e6),
        ("llama3", genie(500000, pairs=128), f"{ENCODING}.rope-dim", 64),
        (
            "llama3.2",
            genie(500000, dashed(samples.LLAMA3_SCALING, factor=8)),
            f"{ENCODING}.rope-scaling.factor",
            32,
        ),
        ("llama3.2", genie(500000, flat=True), f"{ENCODING}.rope-scaling.rope-type", "llama3"),
        (
            "phi",
            genie(10000, LONGROPE | {"short-factor": LONG}, context=8192),
            f"{ENCODING}.rope-scaling.short-factor",
            SHORT,
        ),
        (
            "qwen3-vl",
            genie(5e6, {"rope-type": "qwen2vl-mrope", "mrope-section": [24, 20, 20]}),
            f"{ENCODING}.rope-scaling.rope-type",
            "qwen3vl-mrope",
        ),
        ("yarn", samples.config("qwen3", 1e6, 131072), "rope_scaling.factor", 4),
        ("linear", samples.config("llama", 1e4, 16384), "rope_scaling.rope_type", "linear"),
        (
            "yarn",
            {k: v for k, v in MODELS["yarn"].items() if k != "rope_theta"},
            "rope_theta",
            1e6,
        ),
        (
            "yarn",
            MODELS["yarn"] | {"rope_scaling": YARN | {"attention_factor": 1.0}},
            "rope_scaling.attention_factor",
            None,
        ),
        ("gemma3", MODELS["gemma3"] | {"rope_local_base_freq": 1e6}, "rope_local_base_freq", 1e4),
    ],
)
def test_a_mismatch_comes_with_a_fix_that_works(check, model, content, key, value):
    result = check(content, model, "--json")
    assert (result.report["verdict"], result.exit_code) == ("mismatch", 1)
    assert fixes(result)[key] == value
    assert check(apply_fixes(content, result), model).exit_code == 0


def test_the_worst_angle_is_taken_at_the_deployed_context(check):
    exponents = np.arange(64) / 64
    per_position = (10000.0**-exponents - 500000.0**-exponents).max()
    for options, last in (((), 4095), (("--context", 101), 100)):
        report = check(genie(10000), "llama3", "--json", *options).report
        assert report["comparisons"][0]["worst_angle"] == pytest.approx(per_position * last, 1e-5)


def test_genie_findings_beyond_the_numbers(check):
    assert "beyond the model's 8192" in check(genie(5e5, context=16384), "llama3").stdout
    both = genie(5e5)
    both["dialog"]["engine"]["backend"]["QnnHtp"]["rope-theta"] = 10000
    result = check(both, "llama3")
    assert result.exit_code == 1 and "set twice" in result.stdout


@pytest.mark.parametrize(
    ("model", "content", "cause"),
    [
        ("llama3", genie(None, flat=True), "rope-theta is missing"),
        ("yarn", genie(1e6, {"rope-type": "[red]yarn"}), "'[red]yarn'"),
        ("gpt2", genie(1e4), "no RoPE settings"),
        ("llama3", {"model_type": "recurrent_gemma"}, "max_position_embeddings"),
        ("llama3", {"model_type": "mamba2", "time_step_limit": [0.0, INFINITY]}, "no RoPE"),
        ("yarn", MODELS["yarn"] | {"rope_scaling": YARN | {"beta_fats": 8}}, "beta_fats"),
    ],
)
def test_what_cannot_be_checked_does_not_pass(check, model, content, cause):
    result = check(content, model)
    assert result.exit_code == 1
    assert cause in result.stdout and "Not confirmed" in result.stdout


def header(theta, length, **more):
    keys = {"embedding_length": 4096, "attention.head_count": 32, "context_length": length}
    scaling = {f"rope.scaling.{key}": value for key, value in more.items()}
    return keys | {"rope.freq_base": theta} | scaling


def divisors(factor):
    return {"rope_freqs.weight": samples.llama3_divisors(5e5, 128, factor)}


GGUF_YARN = header(1e6, 131072, type="yarn", factor=4.0, original_context_length=32768)
GGUF_PHI = header(1e4, 131072, original_context_length=4096, attn_factor=math.sqrt(17 / 12))
PHI_TENSORS = {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}
GEMMA4 = header(1e6, 131072) | {"attention.key_length": 512, "attention.key_length_swa": 256}


@pytest.mark.parametrize(
    ("model", "architecture", "keys", "tensors"),
    [
        ("llama3", "llama", header(5e5, 8192, type="none", factor=2.0), {}),
        ("llama3.2", "llama", header(5e5, 131072), divisors(32)),
        ("linear", "llama", header(None, 16384, factor=4.0), {}),
        ("linear", "llama", header(None, 16384) | {"rope.scale_linear": 4.0}, {}),
        ("dynamic", "llama", header(1e4, 4096), {}),
        ("yarn", "qwen3", GGUF_YARN, {}),
        ("phi", "phi3", GGUF_PHI, PHI_TENSORS),
        ("gemma3", "gemma3", header(1e6, 131072, type="linear", factor=8.0), {}),
        (
            "gemma4",
            "gemma4",
            GEMMA4 | {"rope.dimension_count": 512, "rope.dimension_count_swa": 256},
            {"rope_freqs.weight": [1.0] * 64 + [1e30] * 192},
        ),
        (
            "qwen2-vl",
            "qwen2vl",
            header(1e6, 32768) | {"rope.dimension_sections": [16, 24, 24, 0]},
            {},
        ),
        (
            "qwen3-vl",
            "qwen3vl",
            header(5e6, 32768) | {"rope.dimension_sections": [24, 20, 20, 0]},
            {},
        ),
    ],
)
def test_right_gguf_passes(check, tmp_path, model, architecture, keys, tensors):
    result = check(write_gguf(tmp_path / "m.gguf", architecture, keys, tensors), model)
    assert result.exit_code == 0, result.stdout


@pytest.mark.parametrize(
    ("model", "keys", "tensors", "key", "value"),
    [
        ("llama3", header(None, 8192), {}, "llama.rope.freq_base", 5e5),
        (
            "llama3",
            header(5e5, 8192) | {"rope.dimension_count": 64},
            {},
            "llama.rope.dimension_count",
            128,
        ),
        (
            "llama3.2",
            header(5e5, 131072),
            {},
            "rope_freqs.weight",
            divisors(32)["rope_freqs.weight"],
        ),
        (
            "llama3.2",
            header(5e5, 131072),
            divisors(8),
            "rope_freqs.weight",
            divisors(32)["rope_freqs.weight"],
        ),
        ("yarn", header(1e6, 131072), {}, "llama.rope.scaling.factor", 4),
        (
            "yarn",
            GGUF_YARN | {"rope.scaling.attn_factor": 1.1},
            {},
            "llama.rope.scaling.attn_factor",
            1,
        ),
        ("phi", GGUF_PHI, {}, "rope_factors_long.weight", LONG),
        ("gemma3", header(1e6, 131072, factor=8.0), {}, "llama.rope.freq_base_swa", 1e4),
        ("qwen2-vl", header(1e6, 32768), {}, "llama.rope.dimension_sections", [16, 24, 24, 0]),
    ],
)
def test_gguf_mismatch_names_its_key(check, tmp_path, model, keys, tensors, key, value):
    result = check(write_gguf(tmp_path / "m.gguf", "llama", keys, tensors), model, "--json")
    assert result.exit_code == 1
    assert fixes(result)[key] == pytest.approx(value, rel=1e-5)


def test_gguf_loses_dynamic_scaling_past_the_trained_length(check, tmp_path):
    file = write_gguf(tmp_path / "m.gguf", "llama", header(1e4, 4096))
    result = check(file, "dynamic", "--context", 8192)
    assert result.exit_code == 1 and "no GGUF key is known" in result.stdout


def test_a_key_that_llama_cpp_ignores_is_not_confirmed(check, tmp_path):
    keys = GGUF_YARN | {"rope.scaling.yarn_beta_fast": 16.0}
    report = check(write_gguf(tmp_path / "m.gguf", "qwen3", keys), "yarn-betas", "--json").report
    assert report["verdict"] == "cannot check" and "yarn_beta_fast" in report["unchecked"][0]


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
@pytest.mark.parametrize("moved", [True, False])
def test_row_order_is_compared_with_the_weights(check, tmp_path, architecture, moved):
    query = np.random.default_rng(0).standard_normal((256, 32), np.float32)
    (tmp_path / "model").mkdir()
    save_file({"model.layers.0.self_attn.q_proj.weight": query}, tmp_path / "model/w.safetensors")
    tensors = {"blk.0.attn_q.weight": samples.interleave_rows(query, 2) if moved else query}
    result = check(
        write_gguf(tmp_path / "m.gguf", architecture, header(5e5, 8192), tensors), "llama3"
    )
    assert result.exit_code == (0 if moved == (architecture == "llama") else 1)
    assert "q rows" in result.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_json_reads_the_same_however_it_was_saved(check, tmp_path, encoding):
    text = json.dumps(genie(500000), indent=1).replace("500000", "5e5").replace("4096", "4.096e3")
    (tmp_path / "saved.json").write_text(text, encoding, newline="\r\n")
    assert check(tmp_path / "saved.json", "llama3").stdout == check(genie(5e5), "llama3").stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b'{"dialog": {\n  "size": 1,\n}}', "line 3, column 1"),
        (b"\x89PNG\r\n\x1a\n\xff", "not JSON"),
        (b"[]", "JSON object"),
        (b"{}", "neither a Genie config"),
        (json.dumps(genie("500000")).encode(), "rope-theta must be a positive number"),
        (b" " * (MAX_JSON_BYTES + 1), "16 MiB"),
        (b"GGUF\x03\0\0\0\x01", "truncated"),
        (b"GGUF\x09\0\0\0" + bytes(16), "version 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_line(check, tmp_path, content, cause):
    path = tmp_path / "[bold]input"
    if content:
        path.write_bytes(content)
    result = check(path, "llama3", "--json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_a_gguf_cut_anywhere_is_called_truncated(check, tmp_path):
    vocabulary = {"tokenizer.ggml.tokens": ["a", "bc"], "tokenizer.ggml.scores": [0.5, 1.5]}
    path = write_gguf(tmp_path / "m.gguf", "llama", header(5e5, 131072), divisors(32), vocabulary)
    whole = path.read_bytes()
    for size in range(4, len(whole), 11):
        path.write_bytes(whole[:size])
        assert "truncated" in check(path, "llama3.2").stderr, size


def test_a_models_own_code_is_not_run_unasked(run_command, tmp_path):
    content = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    file = write_json(tmp_path / "config.json", content)
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    result = run_command("check", file, "--model", tmp_path)
    assert result.exit_code == 2 and "--trust-remote-code" in result.stderr


def test_plot(check, tmp_path):
    assert check(genie(10000), "llama3", "--plot", tmp_path / "plot.svg").exit_code == 1
    assert "wavelength" in (tmp_path / "plot.svg").read_text()
