"""A real language model on llama.cpp, fetched once into a cache folder.

`JIANMU_TEST_CACHE` names the folder. llama.cpp comes from PATH, or else from conda-forge.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

from tests.support import program

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CACHE = Path(os.environ.get("JIANMU_TEST_CACHE") or Path.home() / ".cache" / "jianmu-tests")
TEMPLATE = Path(__file__).with_name("llama_tools.jinja")
CONTEXT_TOKENS = 4096


@contextlib.contextmanager
def server(log_file):
    """Serve the model on loopback, and give the server's URL."""
    command = [_llama_server(), "--model", _weights(), "--ctx-size", str(CONTEXT_TOKENS)]
    command += ["--jinja", "--chat-template-file", TEMPLATE, "--offline", "--no-ui"]
    # One thread, since llama.cpp's threads spin while they wait for each other on a busy machine.
    command += ["--parallel", "1", "--threads", "1"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            while not _is_ready(url):
                assert process.poll() is None, f"llama-server stopped:\n{log_file.read_text()}"
                time.sleep(0.2)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def _llama_server():
    prefix = CACHE / "llama.cpp"
    found = shutil.which("llama-server") or shutil.which("llama-server", path=prefix / "bin")
    if not found:
        create = ["create", "-y", "-q", "-p", prefix, "-c", "conda-forge", "llama.cpp=*=cpu*"]
        subprocess.run([program("micromamba"), *create], check=True)
    return found or prefix / "bin" / "llama-server"


def _weights():
    file = CACHE / f"{MODEL.partition('/')[2]}-Q8_0.gguf"
    if not file.exists():
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        from huggingface_hub import snapshot_download

        wanted = ["config.json", "tokenizer.json", "model.safetensors"]
        folder = snapshot_download(MODEL, allow_patterns=wanted)
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(f".{os.getpid()}.partial")
        _convert(Path(folder), partial)
        partial.replace(file)
    return file


def _convert(folder, file):
    """Write a Llama-architecture model as GGUF. llama.cpp's own converter needs PyTorch."""
    import gguf

    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_tokenizer(writer, config, json.loads((folder / "tokenizer.json").read_bytes()))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    eight_bit = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in _tensors(folder / "model.safetensors"):
        if count := heads.get(name.split(".")[-2]):
            # Transformers keeps each head's rotary pairs in two halves, and llama.cpp adjacent.
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        name = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            writer.add_tensor(name, gguf.quants.quantize(tensor, eight_bit), raw_dtype=eight_bit)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer, config, tokenizer):
    import gguf

    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    kinds = [gguf.TokenType.NORMAL] * len(vocabulary)
    for token in tokenizer["added_tokens"]:
        if token["special"]:
            kinds[token["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(kinds)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def _tensors(file):
    """Read safetensors by hand, since numpy has no bfloat16: it is the top half of a float32."""
    import numpy

    raw = numpy.memmap(file, numpy.uint8, "r")
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(bytes(raw[8:start]))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        assert entry["dtype"] == "BF16", f"{name} is {entry['dtype']}"
        begin, end = entry["data_offsets"]
        halves = numpy.array(raw[start + begin : start + end]).view("<u2")
        yield name, (halves.astype("<u4") << 16).view("<f4").reshape(entry["shape"])
