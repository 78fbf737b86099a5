"""Small BERT models for llama.cpp, which embed and rerank. Its own converter would need PyTorch."""

import json
import re
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from tests.real.servers import CACHE

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def converted(model):
    """The path of the model as GGUF."""
    path = CACHE / f"{model.rpartition('/')[2]}.gguf"
    if not path.exists():
        files = ["config.json", "vocab.txt", "model.safetensors"]
        _write(
            Path(snapshot_download(model, allow_patterns=files)), path.with_suffix(".part"), model == RERANKER
        )
        path.with_suffix(".part").rename(path)
    return path


def _write(folder, path, ranks):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)

    words = (folder / "vocab.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n")
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    # llama.cpp marks the start of a word, where BERT marks its other pieces.
    writer.add_token_list(
        [w if re.fullmatch(r"\[.+\]", w) else w[2:] if w[:2] == "##" else f"\u2581{w}" for w in words]
    )

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    heads = {"pooler.dense": "cls", "classifier": "cls.output"} if ranks else {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        part, _, kind = name.removeprefix("bert.").rpartition(".")
        if part in heads or (part != "pooler.dense" and kind != "position_ids"):
            writer.add_tensor(f"{heads.get(part) or names.get_name(part)}.{kind}", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
