"""The case table: rope settings of real models, and small ones for what those leave out.

The settings are from each model's `config.json` or a public copy of it. Those in `UNCONFIRMED`
were not checked against one; they are valid cases whether or not the model has them exactly.
"""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Case:
    name: str
    variant: str
    head_size: int
    heads: tuple[int, int]  # of query and key
    max_position: int
    parameters: dict[str, Any] = field(default_factory=dict)
    neox: bool = True
    max_model_len: int = 2048
    table_dtype: str | None = None  # where the model asks for another than its own
    positions_factor: int = 4
    # "transformers" where stock vLLM crashes or departs from the model's definition.
    oracle: str = "vllm"

    @property
    def rotary_dim(self) -> int:
        fraction = self.parameters.get("partial_rotary_factor", 1.0)
        return self.parameters.get("rope_dim") or int(self.head_size * fraction)


def rope(rope_type: str, theta: float, **more: Any) -> dict[str, Any]:
    return {"rope_type": rope_type, "rope_theta": theta, **more}


def scaled(rope_type: str, theta: float, factor: Any, trained: int, **more: Any) -> dict[str, Any]:
    return rope(rope_type, theta, factor=factor, original_max_position_embeddings=trained, **more)


PHI_SHORT_FACTOR = [
    1.0, 1.02, 1.03, 1.03, 1.05, 1.05, 1.05, 1.05, 1.05, 1.0699999, 1.0999999, 1.1099999,
    1.1599998, 1.1599998, 1.1699998, 1.2899998, 1.3399998, 1.6799998, 1.7899998, 1.8199998,
    1.8499998, 1.8799998, 1.9099997, 1.9399997, 1.9899997, 2.0199997, 2.0199997, 2.0199997,
    2.0199997, 2.0199997, 2.0199997, 2.0299997, 2.0299997, 2.0299997, 2.0299997, 2.0299997,
    2.0299997, 2.0299997, 2.0299997, 2.0299997, 2.0799997, 2.0899997, 2.1899996, 2.2199996,
    2.5899994, 2.7299995, 2.7499995, 2.8399994,
]  # fmt: skip
PHI_LONG_FACTOR = [
    1.08, 1.11, 1.14, 1.34, 1.5899999, 1.6, 1.62, 2.6200001, 3.23, 3.23, 4.79, 7.4, 7.7000003,
    9.09, 12.2, 17.67, 24.460001, 28.570002, 30.420002, 30.840002, 32.590004, 32.930004,
    42.320004, 44.960003, 50.340004, 50.450005, 57.550003, 57.930004, 58.210003, 60.140003,
    62.610004, 62.620003, 62.710003, 63.140003, 63.140003, 63.770004, 63.930004, 63.960003,
    63.97, 64.03, 64.07, 64.08, 64.12, 64.41, 64.48, 64.51, 64.53, 64.84,
]  # fmt: skip
PHI = rope(
    "longrope",
    1e4,
    short_factor=PHI_SHORT_FACTOR,
    long_factor=PHI_LONG_FACTOR,
    original_max_position_embeddings=4096,
)
BETAS = {"beta_fast": 32, "beta_slow": 1}
V4 = {"is_deepseek_v4": True, "rope_dim": 64, "mscale": 0, "mscale_all_dim": 0}
QWEN_AXES = {"mrope_section": [16, 24, 24]}

# fmt: off
MODELS = [
    Case("Qwen3-8B", "plain", 128, (32, 8), 40960, rope("default", 1e6)),
    Case("Llama-3.1-8B", "llama3", 128, (32, 8), 131072,
         scaled("llama3", 5e5, 8.0, 8192, low_freq_factor=1.0, high_freq_factor=4.0)),
    Case("Llama-4-Scout", "llama3", 128, (40, 8), 10485760,
         scaled("llama3", 5e5, 16.0, 8192, low_freq_factor=1.0, high_freq_factor=1.0)),
    Case("gemma-4-26B-A4B", "gemma4", 512, (16, 2), 262144,
         rope("proportional", 1e6, partial_rotary_factor=0.25)),
    Case("gpt-oss-20b", "yarn", 64, (64, 8), 131072,
         scaled("yarn", 150000, 32.0, 4096, truncate=False, **BETAS), table_dtype="float32"),
    Case("DeepSeek-V3", "deepseek", 64, (128, 1), 163840,
         scaled("deepseek_yarn", 1e4, 40, 4096, mscale=1.0, mscale_all_dim=1.0, **BETAS),
         neox=False),
    Case("DeepSeek-V4-Flash compressed", "deepseek-v4", 512, (64, 1), 1048576,
         scaled("deepseek_llama_scaling", 160000, 16, 65536, attention_factor=1.0, **BETAS, **V4),
         neox=False),
    Case("DeepSeek-V4-Flash sliding", "deepseek-v4", 512, (64, 1), 1048576,
         scaled("deepseek_yarn", 1e4, 1.0, 1048576, **V4), neox=False),
    Case("Qwen2.5-VL-7B", "mrope", 128, (28, 4), 128000, rope("default", 1e6, **QWEN_AXES)),
    Case("Qwen3-VL-32B", "mrope", 128, (64, 8), 262144,
         rope("default", 5e6, mrope_section=[24, 20, 20], mrope_interleaved=True),
         positions_factor=1),
    Case("Phi-3.5-mini short", "longrope", 96, (32, 32), 131072, PHI, max_model_len=4096),
    Case("Phi-3.5-mini long", "longrope", 96, (32, 32), 131072, PHI, max_model_len=4097),
]

UNCONFIRMED = [
    Case("Llama-4-Scout vision", "llama4-vision", 88, (16, 16), 576,
         rope("mllama4", 1e4, partial_rotary_factor=0.5), neox=False, table_dtype="complex64"),
    Case("gemma-3-27b", "linear", 128, (32, 16), 131072, rope("linear", 1e6, factor=8.0)),
    Case("Qwen2.5-VL-7B with YaRN", "mrope", 128, (28, 4), 128000,
         scaled("yarn", 1e6, 4, 32768, **QWEN_AXES), positions_factor=1, oracle="transformers"),
    Case("GLM-4.1V-9B", "mrope", 128, (32, 2), 65536,
         rope("default", 1e4, partial_rotary_factor=0.5, mrope_section=[8, 12, 12]), neox=False),
    Case("Ling-3.0-flash-VL", "mrope-bailing", 64, (32, 1), 262144,
         rope("bailing_mrope", 6e6, mrope_section=[8, 12, 12]), neox=False),
    Case("ERNIE-4.5-VL", "mrope-ernie", 128, (20, 4), 131072,
         rope("default", 5e5, mrope_section=[22, 22, 20]), neox=False),
    Case("Hunyuan-A13B", "ntk-alpha", 128, (32, 8), 32768,
         rope("dynamic", 1e4, alpha=1000.0, factor=1.0)),
    Case("internlm2.5-7b", "dynamic-ntk", 128, (32, 8), 32768, rope("dynamic", 1e6, factor=2.0)),
]

SYNTHETIC = [
    Case("fixed NTK", "ntk", 128, (32, 8), 32768, rope("ntk", 1e6, factor=4.0)),
    Case("mixed NTK", "ntk", 64, (4, 2), 2048, rope("ntk", 1e4, factor=4.0, mixed_b=0.625)),
    Case("dynamic NTK past its trained length", "dynamic-ntk", 64, (4, 2), 2048,
         rope("dynamic", 1e4, factor=4.0, max_trained_positions=512)),
    Case("partial width", "plain", 80, (4, 2), 2048,
         rope("default", 1e4, partial_rotary_factor=0.4)),
    Case("partial width, GPT-J", "plain", 128, (4, 2), 2048,
         rope("default", 1e4, partial_rotary_factor=0.5), neox=False),
    Case("uneven interleaved axes", "mrope", 64, (4, 2), 2048,
         rope("default", 1e4, mrope_section=[11, 11, 10], mrope_interleaved=True)),
    Case("MRoPE with YaRN and room for videos", "mrope", 128, (4, 2), 2048,
         scaled("yarn", 1e6, 4, 512, **QWEN_AXES), oracle="transformers"),
    Case("MRoPE with linear scaling", "linear", 128, (4, 2), 512,
         rope("linear", 1e6, factor=4.0, **QWEN_AXES), oracle="transformers"),
    Case("integer linear factor", "linear", 64, (4, 2), 512, rope("linear", 1e4, factor=4),
         oracle="transformers"),
    Case("YaRN with null settings", "yarn", 64, (4, 2), 2048,
         scaled("yarn", 1e4, None, 512, beta_fast=None), oracle="transformers"),
    Case("YaRN with magnitudes", "yarn", 64, (4, 2), 2048,
         scaled("yarn", 1e4, 4.0, 512, mscale=1.0, mscale_all_dim=0.5), oracle="transformers"),
    Case("DeepSeek untruncated", "deepseek", 64, (4, 1), 2048,
         scaled("deepseek_yarn", 1e4, 4.0, 512, truncate=False, attention_factor=1.1),
         neox=False, oracle="transformers"),
    Case("LongRoPE with attention_factor", "longrope", 96, (4, 2), 131072,
         PHI | {"attention_factor": 1.5}, oracle="transformers"),
    Case("vision tower", "apply-rotary", 80, (16, 16), 2048, rope("default", 1e4)),
    Case("vision tower, GPT-J", "apply-rotary", 64, (16, 16), 2048, rope("default", 1e4),
         neox=False),
    Case("Llama in Transformers", "transformers", 128, (32, 8), 2048, rope("default", 5e5),
         oracle="transformers"),
    Case("GLM in Transformers", "transformers", 128, (32, 2), 2048,
         rope("default", 1e4, partial_rotary_factor=0.5), neox=False, oracle="transformers"),
]
# fmt: on

CASES = [*MODELS, *UNCONFIRMED, *SYNTHETIC]


def named(name: str, **changes: Any) -> Case:
    return replace(next(case for case in CASES if case.name == name), **changes)
