"""Trains the byte-level transformer in a hand-written loop. Kill it and run it again: it resumes.

python -m examples.train_transformer --checkpoints checkpoints
"""

import argparse
import itertools
import pathlib

import jax
import orbax.checkpoint as ocp

import gradtx
from examples import language_model

MICRO_BATCHES = 2


def optimizer(steps):
    rate = gradtx.warmup_cosine_decay_schedule(0.0, 4e-3, steps // 10, steps)
    adamw = gradtx.adamw(rate, b2=0.95, weight_decay=0.1, mask="*/kernel")
    clipped = gradtx.chain(gradtx.clip_by_global_norm(1.0), adamw)
    return gradtx.accumulate(gradtx.skip_nonfinite(clipped), MICRO_BATCHES)


def main(options):
    train, validation = language_model.corpus()
    tx = optimizer(options.steps)
    params = language_model.init(0, width=options.width, dtype=options.dtype)
    run = {"params": params, "state": tx.init(params)}
    print(gradtx.describe(tx, params))

    @jax.jit(donate_argnums=0)
    def micro_step(run, batch):
        loss, grads = jax.value_and_grad(language_model.loss)(run["params"], batch)
        updates, state = tx.update(grads, run["state"], run["params"], weight=len(batch))
        return {"params": gradtx.apply_updates(run["params"], updates), "state": state}, loss

    keep_two = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(options.checkpoints.absolute(), options=keep_two) as manager:
        done = manager.latest_step() or 0
        if done:
            run = manager.restore(done, args=ocp.args.StandardRestore(run))
            print(f"resumed at step {done}")
        stream = gradtx.batches(train, options.batch_size // MICRO_BATCHES, epochs=None)
        stream = itertools.islice(stream, done * MICRO_BATCHES, None)
        for step in range(done + 1, options.steps + 1):
            for batch in itertools.islice(stream, MICRO_BATCHES):
                run, loss = micro_step(run, batch)
            if step % options.save_every == 0 or step == options.steps:
                manager.save(step, args=ocp.args.StandardSave(run))
                manager.wait_until_finished()
                logged = {"loss": loss} | gradtx.metrics(run["state"])
                print(
                    "  ".join(f"{name} {value:.4g}" for name, value in logged.items()), flush=True
                )
    print(f"validation loss {jax.jit(language_model.loss)(run['params'], validation):.7f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", type=pathlib.Path, required=True)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--save-every", type=int, default=50)
    main(parser.parse_args())
