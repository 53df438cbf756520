"""A diffusion decoder, GPT-2, two ResNets and a small MLP, in the memory formats they come in."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tvmops import api
from tvmops.bench.models import Compiler, Model, Program
from tvmops.bench.results import COMPILED, FUSED
from tvmops.device import Device

Step = Callable[[nn.Module, Tensor], Tensor]


def models(device: Device) -> list[Model]:
    on_gpu = device.kind == "cuda"
    where = torch.device("cuda", device.index) if on_gpu else torch.device("cpu")
    half, brain = (torch.float16, torch.bfloat16) if on_gpu else (torch.float32,) * 2
    side, tokens, images = (512, (8, 1024), 64) if on_gpu else (32, (1, 32), 1)

    def model(
        name: str,
        network: Callable[[], nn.Module],
        inputs: Callable[[], Tensor],
        dtype: torch.dtype,
        step: Step = _infer,
        package: str = "",
    ) -> Model:
        title = f"{name}, {str(dtype).removeprefix('torch.')}"
        build = partial(_program, network, inputs, step, where, dtype)
        return Model(title, build, package)

    latents = partial(torch.randn, 1, 4, side // 8, side // 8)
    text, pictures = (
        partial(torch.randint, 50257, tokens),
        partial(torch.randn, images, 3, 224, 224),
    )
    batch = 128 if on_gpu else 2
    vision = partial(model, inputs=pictures, dtype=half, package="torchvision")
    language = partial(model, package="transformers")
    gpt2, shorter = f"GPT-2 on {tokens[0]}x{tokens[1]} tokens", ((tokens[0] + 1) // 2, tokens[1])
    return [
        model(f"decoder to {side}x{side}", _decoder, latents, brain),
        model(f"decoder to {side}x{side}, training step", _decoder, latents, brain, _train),
        language(gpt2, _gpt2, text, half),
        language(f"{gpt2}, training step", partial(_gpt2, "loss"), text, brain, _minimise),
        language(
            f"SmolLM2-360M's architecture on {shorter[0]}x{shorter[1]} tokens",
            _smollm2,
            partial(torch.randint, 49152, shorter),
            brain,
        ),
        language(
            "DistilBERT on 1x128 tokens", _distilbert, partial(torch.randint, 30522, (1, 128)), half
        ),
        vision(f"ResNet-50 at batch {images}", partial(_vision, "resnet50")),
        vision(f"MobileNetV3 at batch {images}", _mobilenet),
        vision(f"Swin-T at batch {images}", partial(_vision, "swin_t")),
        Model(
            f"ResNet-34 at batch {batch}, training step, {'autocast' if on_gpu else 'float32'}",
            partial(_classifier, partial(_vision, "resnet34"), batch, where),
            package="torchvision",
        ),
        model("small MLP at batch 4", _small_mlp, partial(torch.randn, 4, 64), torch.float32),
    ]


def compilers(device: Device) -> dict[str, Compiler]:
    """Ours comes first, so that its form with CUDA graphs finds the records."""
    torch.compiler.reset()  # it stops compiling a function after a few forms
    found: dict[str, Compiler] = {FUSED[0]: api.compile, COMPILED[0]: torch.compile}
    found["max-autotune"] = partial(torch.compile, mode="max-autotune")
    if device.kind == "cuda":
        found["reduce-overhead"] = partial(torch.compile, mode="reduce-overhead")
        found[FUSED[1]] = partial(torch.compile, backend="tvmops", mode="reduce-overhead")
    return found


def _program(
    network: Callable[[], nn.Module],
    inputs: Callable[[], Tensor],
    step: Step,
    where: torch.device,
    dtype: torch.dtype,
) -> Program:
    torch.manual_seed(0)
    net, x = network().to(where, dtype).eval(), inputs().to(where)
    x = x.to(dtype) if x.is_floating_point() else x
    wide_x = x.float() if x.is_floating_point() else x
    return Program(
        partial(step, net, x),
        lambda: step(copy.deepcopy(net).float(), wide_x),
        lambda compiler: partial(step, compiler(net), x),
    )


def _infer(net: nn.Module, x: Tensor) -> Tensor:
    with torch.no_grad():
        result: Tensor = net(x)
    return result


def _train(net: nn.Module, x: Tensor) -> Tensor:
    return _descend(net, net(x).float().square().mean())


def _minimise(net: nn.Module, x: Tensor) -> Tensor:
    return _descend(net, net(x))


def _classifier(network: Callable[[], nn.Module], batch: int, where: torch.device) -> Program:
    """Its training step, with float32 weights, and on a GPU under autocast."""
    torch.manual_seed(0)
    net, x = network().to(where), torch.randn(batch, 3, 224, 224, device=where)
    labels = torch.randint(1000, [batch], device=where)

    def step(net: nn.Module, x: Tensor, autocast: bool) -> Tensor:
        with torch.autocast(where.type, enabled=autocast):
            loss = nn.functional.cross_entropy(net(x), labels)
        return _descend(net, loss)

    return Program(
        partial(step, net, x, x.is_cuda),
        lambda: step(copy.deepcopy(net).double(), x.double(), False),
        lambda compiler: partial(step, compiler(net), x, x.is_cuda),
    )


def _descend(net: nn.Module, loss: Tensor) -> Tensor:
    """Returns the first layer's gradient. At a rate of 0, all steps do the same work."""
    optimizer = torch.optim.SGD(net.parameters(), lr=0)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    gradient = next(net.parameters()).grad
    assert gradient is not None
    return gradient


def _decoder() -> nn.Module:
    """The layers of Stable Diffusion's image decoder."""
    channels = 512
    layers: list[nn.Module] = [nn.Conv2d(4, channels, 3, padding=1)]
    layers += [_Residual(512, 512), _PixelAttention(512), _Residual(512, 512)]
    for level, width in enumerate([512, 512, 256, 128]):
        if level:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, padding=1)]
        layers += [_Residual(channels, width), _Residual(width, width), _Residual(width, width)]
        channels = width
    return nn.Sequential(*layers, *_normed_convolution(channels, 3))


def _normed_convolution(channels: int, filters: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, channels, 1e-6), nn.SiLU(), nn.Conv2d(channels, filters, 3, padding=1)]


class _Residual(nn.Module):
    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        first, second = (
            _normed_convolution(channels, filters),
            _normed_convolution(filters, filters),
        )
        self.body = nn.Sequential(*first, *second)
        self.skip = nn.Identity() if channels == filters else nn.Conv2d(channels, filters, 1)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.skip(x) + self.body(x)
        return result


class _PixelAttention(nn.Module):
    """With one head, as wide as the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(32, channels, 1e-6)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(channels, channels) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(x).flatten(2).mT[:, None]
        operands = self.query(pixels), self.key(pixels), self.value(pixels)
        mixed = self.mix(nn.functional.scaled_dot_product_attention(*operands))
        result: Tensor = x + mixed.mT.reshape(x.shape)
        return result


class _Transformer(nn.Module):
    def __init__(self, name: str, architecture: str, output: str, **sizes: Any) -> None:
        super().__init__()
        transformers = importlib.import_module("transformers")
        config = getattr(transformers, f"{architecture}Config")(use_cache=False, **sizes)
        self.model, self._output = getattr(transformers, name)(config), output

    def forward(self, tokens: Tensor) -> Tensor:
        labels = {"labels": tokens} if self._output == "loss" else {}
        result: Tensor = self.model(tokens, **labels)[self._output]
        return result


def _gpt2(output: str = "logits") -> nn.Module:
    return _Transformer("GPT2LMHeadModel", "GPT2", output)


def _smollm2() -> nn.Module:
    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 15, "num_key_value_heads": 5, "vocab_size": 49152}
    return _Transformer("LlamaForCausalLM", "Llama", "logits", tie_word_embeddings=True, **sizes)


def _distilbert() -> nn.Module:
    return _Transformer("DistilBertModel", "DistilBert", "last_hidden_state")


def _small_mlp() -> nn.Module:
    """Its time is the host's."""
    blocks = ([nn.LayerNorm(64), nn.Linear(64, 64), nn.ReLU()] for _ in range(16))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def _mobilenet() -> nn.Module:
    """With the statistics that it starts with, its activations would vanish in half precision."""
    net = _vision("mobilenet_v3_large")
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    with torch.no_grad():
        net(torch.randn(4, 3, 224, 224))
    return net


def _vision(name: str) -> nn.Module:
    net: nn.Module = importlib.import_module("torchvision.models").get_model(name)
    return net
