"""The fine-tuning example, on a tiny GPT-2 with random weights and with no network."""

import json
import re

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from examples import finetune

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
    for option in ("--float32", "--in-backward"):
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
    for content, message in [(b" \n", "is empty"), (b"w1 w2", "too few"), (b"\xff", "UTF-8")]:
        (tmp_path / "text").write_bytes(content)
        with pytest.raises(SystemExit, match=message):
            run("run")
    assert not (tmp_path / "run").exists()
