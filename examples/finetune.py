"""Fine-tunes a pretrained GPT-2 or Llama on a text file, in 6 bytes per parameter, or in 4.

    python -m examples.finetune book.txt --checkpoints run
    python -m examples.finetune book.txt --checkpoints run --in-backward \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct

Stop it and give the same command again: it goes on from the last checkpoint.
"""

import argparse
import functools
import itertools
import math
import pathlib
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tqdm

import gradtx
from examples.checkpoint import Checkpoint
from examples.gpt2 import GPT2
from examples.llama import Llama

MODELS = {"gpt2": GPT2, "llama": Llama}
HELD_OUT_ROWS = 64  # at most; otherwise it is the last tenth of the text


def optimizer(model, options):
    steps = options.steps
    rate = gradtx.warmup_cosine_decay_schedule(0.0, options.learning_rate, steps // 10, steps)
    adamw = gradtx.adamw(rate, weight_decay=0.01, mask=list(model.decayed))
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), adamw)
    if options.float32:
        return tx
    return gradtx.stochastic_rounding(gradtx.compress(tx, "int4" if options.int4 else "int8"))


def mean_loss(model, params, rows):
    """The mean cross-entropy of each next token."""
    log_odds = jax.nn.log_softmax(model.logits(params, rows[:, :-1]))
    return -jnp.take_along_axis(log_odds, rows[:, 1:, None], -1).mean()


def training_step(model, tx, in_backward):
    if in_backward:
        return gradtx.update_in_backward(tx, functools.partial(mean_loss, model)).step

    def step(params, state, rows):
        loss, grads = jax.value_and_grad(mean_loss, argnums=1)(model, params, rows)
        updates, state = tx.update(grads, state, params)
        return gradtx.apply_updates(params, updates), state, loss

    return step


def read_text(path):
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")
    if "\0" in text:
        sys.exit(f"{path} has NUL characters. If it is UTF-16, save it as UTF-8.")
    return text if text.strip() else sys.exit(f"{path} is empty. Give a file with text in it.")


def load_model(name):
    try:
        checkpoint = Checkpoint(name)
        if (kind := checkpoint.config.get("model_type")) not in MODELS:
            raise ValueError(f"its type is {kind}, and not {' or '.join(MODELS)}")
        model = MODELS[kind](checkpoint)
        checkpoint.open()
        return model
    except Exception as error:  # the hub, its HTTP client and the tokenizer share no base class
        sys.exit(
            f"Cannot load the model {name!r}: {error}\n"
            "Check the name and the connection, or give --model a folder that holds its files."
        )


def split(model, text, options):
    """Rows of `context` + 1 tokens, to train on and to hold out."""
    if options.context > model.context:
        sys.exit(f"--context is at most {model.context} for this model.")
    tokens, width = np.int32(model.checkpoint.tokenizer.encode(text).ids), options.context + 1
    rows = tokens[: len(tokens) // width * width].reshape(-1, width)
    held_out = min(max(len(rows) // 10, 1), HELD_OUT_ROWS)
    if len(rows) - held_out < options.batch_size:
        sys.exit(
            f"{options.text} has {len(tokens)} tokens, too few for a batch and a held-out row. "
            "Give more text, or lower --context or --batch-size."
        )
    return rows[:-held_out], rows[-held_out:]


def report_memory(program, params, state):
    def size(tree):
        return sum(x.nbytes for x in jax.tree.leaves(tree))

    count, memory = sum(x.size for x in jax.tree.leaves(params)), program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    print(
        f"memory for {count / 1e6:.1f}M parameters: weights {size(params) / 1e6:.1f} MB, optimizer "
        f"{size(state) / 1e6:.1f} MB, peak of a step with activations {peak / 1e6:.1f} MB"
    )


def main(options):
    if options.checkpoints.is_file():
        sys.exit(f"{options.checkpoints} is a file. Give --checkpoints a folder.")
    text, model = read_text(options.text), load_model(options.model)
    tx = optimizer(model, options)
    train, held_out = split(model, text, options)
    params = model.pretrained("float32" if options.float32 else "bfloat16")
    state = tx.init(params)

    @jax.jit
    def evaluate(params):
        return jax.lax.map(lambda row: mean_loss(model, params, row[None]), held_out).mean()

    names = ("model", "float32", "int4", "steps", "learning_rate", "batch_size", "context")
    settings = {name: getattr(options, name) for name in names} | {
        "text": zlib.crc32(text.encode())
    }
    keep = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
    folder = options.checkpoints.absolute()
    with ocp.CheckpointManager(folder, options=keep) as manager:
        done = manager.latest_step() or 0
        saved = manager.metadata(done).custom_metadata if done else settings
        if changed := [name for name in settings if saved.get(name, False) != settings[name]]:
            sys.exit(f"The run in {folder} has another {changed[0]}. Give a new --checkpoints.")
        print(f"held-out loss before: {evaluate(params):.4f}")
        if done:
            like = jax.tree.map(ocp.utils.to_shape_dtype_struct, [params, state])
            del params, state  # or both runs would be in memory at once
            params, state = manager.restore(done, args=ocp.args.StandardRestore(like))
            print(f"resumed at step {done}")

        step = jax.jit(training_step(model, tx, options.in_backward), donate_argnums=(0, 1))
        step = step.lower(params, state, train[: options.batch_size]).compile()
        report_memory(step, params, state)
        batches = gradtx.batches(train, options.batch_size, epochs=None)
        whole = (rows for rows in batches if len(rows) == options.batch_size)
        bar = tqdm.tqdm(
            itertools.islice(whole, done, options.steps), initial=done, total=options.steps
        )
        for count, rows in enumerate(bar, done + 1):
            params, state, loss = step(params, state, rows)
            if not math.isfinite(loss):
                sys.exit(f"The loss is {loss} at step {count}. Lower --learning-rate.")
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if count % options.save_every == 0 or count == options.steps:
                run = ocp.args.StandardSave([params, state])
                manager.save(count, args=run, custom_metadata=settings)
                manager.wait_until_finished()
    print(f"held-out loss after: {evaluate(params):.4f}")


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, but is {text}")
        return kind(text)

    return number


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("text", type=pathlib.Path, help="a UTF-8 file; its end is held out")
parser.add_argument("--checkpoints", type=pathlib.Path, required=True, help="a folder for this run")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, or a folder")
parser.add_argument("--in-backward", action="store_true", help="update during the backward pass")
storage = parser.add_mutually_exclusive_group()
storage.add_argument("--int4", action="store_true", help="4-bit state, which saves one more byte")
storage.add_argument("--float32", action="store_true", help="float32 weights and state, to compare")
parser.add_argument("--steps", type=positive(int), default=100)
parser.add_argument("--learning-rate", type=positive(float), default=1e-4)
parser.add_argument("--batch-size", type=positive(int), default=4)
parser.add_argument("--context", type=positive(int), default=128, help="tokens in a row")
parser.add_argument(
    "--save-every", type=positive(int), default=25, help="steps between checkpoints"
)

if __name__ == "__main__":
    main(parser.parse_args())
