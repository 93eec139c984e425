"""The fine-tuning example, on a tiny GPT-2 with random weights and with no network."""

import json
import re

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from examples import finetune

CUT = {"truncation": dict(direction="Right", max_length=9, strategy="LongestFirst", stride=0)}
WORDS, WIDTH = [f"w{i}" for i in range(160)], 32


@pytest.fixture
def run(tmp_path, capsys):
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (8, WIDTH)}
    dense = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in ("h.0", "h.1"):
        for name, (inputs, outputs) in dense.items():
            shapes[f"{layer}.{name}.weight"] = inputs * WIDTH, outputs * WIDTH
            shapes[f"{layer}.{name}.bias"] = (outputs * WIDTH,)
    for norm in ("h.0.ln_1", "h.0.ln_2", "h.1.ln_1", "h.1.ln_2", "ln_f"):
        shapes |= {f"{norm}.weight": (WIDTH,), f"{norm}.bias": (WIDTH,)}
    random = np.random.default_rng(0)
    weights = {
        n: np.float32(random.normal("ln_" in n and "we" in n, 0.05, x)) for n, x in shapes.items()
    }
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = dict(model_type="gpt2", n_layer=2, n_head=2, n_positions=8, layer_norm_epsilon=1e-5)
    (tmp_path / "config.json").write_text(json.dumps(config))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | CUT))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text(" ".join(WORDS[:7] * 60))

    def run(folder, more=""):
        options = f"--context 8 --steps 12 --save-every 4 --learning-rate 0.005 {more}".split()
        paths = [tmp_path / "text", "--checkpoints", tmp_path / folder, "--model", tmp_path]
        finetune.main(finetune.parser.parse_args([*map(str, paths), *options]))
        return capsys.readouterr().out

    return run


def losses(output):
    return [float(x) for x in re.findall(r"loss \w+: (.*)", output)]


def test_it_learns_as_float32_does_and_resumes_exactly(run, monkeypatch):
    before, after = losses(output := run("whole"))
    assert after < before - 1 and "optimizer" in output
    for option in ("--float32", "--in-backward", "--int4"):
        assert losses(run(option, option))[1] == pytest.approx(after, 0.01)

    def interrupt(bar, **_):
        if next(calls) == 6:
            raise KeyboardInterrupt

    calls = iter(range(99))
    monkeypatch.setattr(finetune.tqdm.tqdm, "set_postfix", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run("stopped")
    assert "resumed at step 4" in (output := run("stopped")) and losses(output)[-1] == after
    with pytest.raises(SystemExit, match="another steps"):
        run("stopped", "--steps 20")


def test_bad_input_is_named(run, tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(SystemExit, match="Cannot load the model 'a/b': no route"):
        run("run", "--model a/b")
    with pytest.raises(SystemExit, match="is a file"):
        run("text")
    with pytest.raises(SystemExit, match="The loss is nan"):
        run("wild", "--learning-rate 1e30")
    for content, message in [
        (b" \n", "is empty"),
        (b"w1 w2", "too few"),
        (b"\xff", "UTF-8"),
        (b"w\0", "NUL"),
    ]:
        (tmp_path / "text").write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            run("run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def llama(run, tmp_path):
    """Replaces the model by a Llama with an untied head, in two files."""
    sizes = {"self_attn.q": (32, 32), "self_attn.k": (16, 32), "self_attn.v": (16, 32)}
    sizes |= {
        "self_attn.o": (32, 32),
        "mlp.gate": (48, 32),
        "mlp.up": (48, 32),
        "mlp.down": (32, 48),
    }
    layer = {f"{name}_proj": shape for name, shape in sizes.items()}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"model.layers.{at}.{name}": shape for at in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (160, 32), "model.norm": (32,), "lm_head": (160, 32)}
    random, files = np.random.default_rng(0), {}
    for file, names in {"a": list(shapes)[:7], "b": list(shapes)[7:]}.items():
        arrays = {
            f"{n}.weight": np.float32(random.normal("norm" in n, 0.05, shapes[n])) for n in names
        }
        safetensors.numpy.save_file(arrays, tmp_path / file)
        files |= dict.fromkeys(arrays, file)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = dict(model_type="llama", vocab_size=160, hidden_size=32, intermediate_size=48)
    config |= dict(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    config |= dict(max_position_embeddings=8, rms_norm_eps=1e-5)
    return lambda **changes: (tmp_path / "config.json").write_text(json.dumps(config | changes))


def test_a_llama_in_several_files(run, llama):
    llama()
    before, after = losses(run("lean", "--in-backward"))
    assert after < before - 1
    for change in ({"attention_bias": True}, {"rope_scaling": {"rope_type": "yarn"}}):
        llama(**change)
        with pytest.raises(SystemExit, match="implemented"):
            run("refused")
