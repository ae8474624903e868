"""Whole models with random weights, at their real size or in miniature. Each takes keywords and returns a dict."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
import transformers as T

Inputs = dict[str, torch.Tensor]


class Entry(NamedTuple):
    make: Callable[[bool], torch.nn.Module]
    # From the batch size, and whether the model is small. A model that is given `labels` also returns its `loss`.
    inputs: Callable[[int, bool], Inputs]


def import_pyg() -> Any:
    """PyTorch Geometric 2.8 calls `torch.jit.script` as it loads, which newer torch lacks. Nothing here needs that."""
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        import torch_geometric
    return torch_geometric


def encoder(is_small: bool) -> dict[str, int]:
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    return sizes if is_small else {}


def distilgpt2(is_small: bool) -> torch.nn.Module:
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 500} if is_small else {"n_layer": 6}
    return T.GPT2LMHeadModel(T.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0))


def bert(is_small: bool) -> torch.nn.Module:
    return T.BertForMaskedLM(T.BertConfig(**encoder(is_small), vocab_size=500 if is_small else 30522))


def vit(is_small: bool) -> torch.nn.Module:
    return T.ViTForImageClassification(
        T.ViTConfig(**encoder(is_small), image_size=64 if is_small else 224, num_labels=1000)
    )


def resnet18(is_small: bool) -> torch.nn.Module:
    widths = [8, 16] if is_small else [64, 128, 256, 512]
    config = T.ResNetConfig(
        embedding_size=widths[0],
        hidden_sizes=widths,
        depths=[1 if is_small else 2] * len(widths),
        layer_type="basic",
        num_labels=1000,
    )
    return T.ResNetForImageClassification(config)


def llama(is_small: bool) -> torch.nn.Module:
    sizes = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8, "intermediate_size": 1376}
    sizes = {**sizes, **encoder(is_small), "vocab_size": 500 if is_small else 32000}
    return T.LlamaForCausalLM(
        T.LlamaConfig(**sizes, num_key_value_heads=sizes["num_attention_heads"] // 2, use_cache=False)
    )


class GraphAttention(torch.nn.Module):
    def __init__(self, is_small: bool) -> None:
        super().__init__()
        layer, width = import_pyg().nn.GATConv, 2 if is_small else 16
        self.first, self.second = (layer(*sizes, add_self_loops=False) for sizes in ((64, width, 4), (4 * width, 16)))

    def forward(self, x: torch.Tensor, edges: torch.Tensor, labels: torch.Tensor | None = None) -> Inputs:
        logits = self.second(F.elu(self.first(x, edges)), edges)
        return {"logits": logits} if labels is None else {"logits": logits, "loss": F.cross_entropy(logits, labels)}


def text(batch: int, is_small: bool) -> Inputs:
    tokens = torch.randint(500 if is_small else 30000, (batch, 12 if is_small else 128))
    return {"input_ids": tokens, "labels": tokens.clone()}


def images(batch: int, is_small: bool) -> Inputs:
    side = 64 if is_small else 224
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(1000, (batch,))}


def graph(batch: int, is_small: bool) -> Inputs:
    nodes = batch * (20 if is_small else 2000)
    return {
        "x": torch.randn(nodes, 64),
        "edges": torch.randint(nodes, (2, 16 * nodes)),
        "labels": torch.randint(16, (nodes,)),
    }


MODELS = {
    "distilgpt2": Entry(distilgpt2, text),
    "BERT": Entry(bert, text),
    "ViT": Entry(vit, images),
    "ResNet-18": Entry(resnet18, images),
    "Llama": Entry(llama, text),
    "GAT": Entry(GraphAttention, graph),
}
