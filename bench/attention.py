"""The suite `attention`: the heads of language, vision and diffusion models."""

from typing import NamedTuple

from tvmops.device import Kind


class _Heads(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    width: int
    options: str  # from the dtype on

    def __str__(self) -> str:
        q = f"{self.batch}x{self.heads}x{self.queries}x{self.width}"
        k = f"{self.batch}x{self.key_heads}x{self.keys}x{self.width}"
        return f"attention {q} {k} {k} {self.options}"


_SHAPES = {
    "cuda": [
        _Heads(8, 12, 12, 1024, 1024, 64, "float16"),
        _Heads(8, 12, 12, 1024, 1024, 64, "bfloat16 causal"),
        _Heads(32, 12, 12, 128, 128, 64, "bfloat16"),
        _Heads(64, 12, 12, 197, 197, 64, "bfloat16"),
        _Heads(2, 8, 8, 4096, 4096, 40, "bfloat16"),
        _Heads(4, 16, 16, 4096, 4096, 128, "bfloat16"),
        _Heads(1, 32, 8, 8192, 8192, 128, "bfloat16 causal"),
        _Heads(16, 32, 8, 1, 2048, 128, "bfloat16"),
        _Heads(1, 1, 1, 4096, 4096, 512, "bfloat16"),
        _Heads(8, 12, 12, 512, 512, 64, "float32"),
    ],
    "cpu": [
        _Heads(2, 8, 8, 512, 512, 64, "float32"),
        _Heads(1, 12, 12, 1024, 1024, 64, "float32 causal"),
        _Heads(4, 12, 12, 128, 128, 64, "float32 mask mask_shape=4,1,1,128"),
        _Heads(2, 12, 12, 197, 197, 64, "float32"),
        _Heads(1, 32, 8, 1, 2048, 128, "float32"),
        _Heads(1, 1, 1, 1024, 1024, 512, "float32"),
    ],
}


def suite(kind: Kind) -> list[str]:
    """One query is a step of generation, which has no backward pass."""
    return [
        f"{each} {step}"
        for each in _SHAPES[kind]
        for step in ("", "backward")[: 1 + (each.queries > 1)]
    ]
