"""Help text for the arguments that many functions share, written once."""

import inspect
import re
import textwrap

from gradtx.arguments.calls import Function, signature

_SELECTOR = 'a glob such as `"*/kernel"`, a list of globs, `leaves_where`, `all_but`, a tree of \
booleans, or a function that returns one'
_MOMENTUM_DTYPE = "A 16-bit dtype stores the momentum in bfloat16, rounded stochastically."
_DECAY_MASK = f"The parameters that decay, by default all: {_SELECTOR}."

GLOSSARY = {
    # Optimizers
    "learning_rate": "The size of the step: a number, or a schedule from the step count to one.",
    "b1": "How much of the momentum is kept at each step.",
    "b2": "How much of the second moment, the average of g², is kept at each step.",
    "eps": "Added to the denominator, so that it is never 0.",
    "eps_root": "Added to the second moment under the square root.",
    "eps_in_sqrt": "Whether `eps` goes under the square root, or after it as in PyTorch.",
    "decay": "How much of the average is kept at each step.",
    "weight_decay": "Each weight shrinks by `learning_rate * weight_decay` of itself per step.",
    "mask": _DECAY_MASK,
    "weight_decay_mask": _DECAY_MASK,
    "mu_dtype": _MOMENTUM_DTYPE,
    "accumulator_dtype": _MOMENTUM_DTYPE,
    "nesterov": "Steps by where the momentum is heading, not by where it is.",
    "lower": "The least value of each parameter: a number, an array, or a tree of those with some \
or all of the parameters' keys. `None` or -inf is no bound.",
    "upper": "The greatest, in the same form. Equal bounds hold a parameter still.",
    # Matrix methods
    "roles": "From `gradtx.roles`. It says which parameters are hidden matrices, and gives their \
axes. Without it, both are guessed from names and shapes; `describe` shows the outcome.",
    "matrices": "A selector of the parameters to treat as matrices, in place of the hidden ones.",
    "axes": "A dict from a selector to `(input axes, output axes)`, for shapes that names do not \
explain. Other axes run over separate matrices. A third item cuts the outputs into that many equal \
blocks, as for a fused qkv weight. A function from the parameters to such a dict works too.",
    "adam_b1": "`b1` for the parameters that go to AdamW.",
    "adam_b2": "`b2` for the parameters that go to AdamW.",
    "refresh_every": "The number of steps between two decompositions.",
    "kl": "Whitens the gradient by one side's average before it enters the other's. That minimizes \
the Kullback-Leibler divergence to the gradient's covariance (Lin et al., 2025).",
    "max_dim": "A side of a matrix that is longer than this gets no preconditioner.",
    "fraction": "The share of each matrix's output neurons that take a step: the largest ones.",
    "coefficients": "One `(a, b, c)` for all steps, or one for each, in place of Polar Express. \
The matrix is then first divided by its Frobenius norm, as in the original Muon.",
    # Pieces
    "buffers": "The arrays to keep for each parameter: a dict from a name to a `Buffer`, or to its \
initial value.",
    "scalars": "The numbers to keep: a dict from a name to a `Scalar`, or to its initial value.",
    "prepare": "Work to do once, before the rule. `prepare(*scalars, **arguments)` returns a dict \
of more keywords for the rule, or `(that dict, *scalars)` if there are scalars.",
    "elementwise": "A promise that the rule treats each element alone. It can then run on packs of \
mixed shapes, and on shards.",
    "makes_step": "Whether the result is a step to add to the parameters, or still a direction. \
Steps of bfloat16 and float16 parameters are rounded so that none is lost. Left open, it counts \
as a step.",
    "costly": "Says that the rule is slow enough for `accumulate` to skip it with a branch.",
    "arguments": "What the rule gets by keyword. A number, a traced value or a schedule arrives as \
this step's value, and a string as it is. Or a declaration: `Hyperparameter`, `Statistic`, \
`Keyword`, `RandomKey`, `MatrixAxes`, `LayerIndex` or `Recomputed`.",
    # Wrappers and state
    "tx": "The transformation to run.",
    "params": "The parameters: any pytree.",
    "state": "An optimizer state, from `tx.init` or `tx.update`.",
    # Schedules
    "init_value": "The value at step 0.",
    "peak_value": "The highest value.",
    "end_value": "The last value, which then holds.",
    "warmup_steps": "The number of steps from `init_value` up to `peak_value`.",
    "transition_begin": "The number of steps to wait before the value starts to change.",
    "staircase": "Changes the value in jumps, once every `transition_steps`.",
    "exponent": "The power to which the cosine's share is raised; above 1 it falls sooner.",
    "pct_start": "The share of `transition_steps`, from 0 to 1, that the rise takes.",
    "div_factor": "The first value is `peak_value / div_factor`.",
    "final_div_factor": "The last value is the first divided by this.",
    # Training and plots
    "loss_fn": "`loss_fn(params, batch)` returns the mean loss over the batch.",
    "data": "A pytree of arrays with one row per example, or a pandas DataFrame.",
    "batch_size": "The number of examples in a batch. `None` takes all of them.",
    "replace": "Draws each batch independently, in place of shuffling once per epoch.",
    "seed": "Decides the order of the examples.",
    "epochs": "How many passes over the data to make, in place of `steps`.",
    "steps": "How many batches to train on.",
    "key": "A PRNG key. If it is given, the loss function gets a new key at each step, as its last \
argument.",
    "has_aux": "Whether the function returns `(loss, aux)`. The history then keeps `aux`.",
    "validation": "Data on which the loss of `eval_params` is measured at each check.",
    "stop": "Called with the `Run` so far at each check. Returning True ends it.",
    "record_path": "Keeps the parameters before each step in the history.",
    "progress": "Shows a tqdm bar.",
    "runs": "A `Run`, or a dict of them as from `compare` or `sweep`.",
    "ax": "The Matplotlib axes to draw on. By default they are new. They are returned.",
}

_ENTRY = re.compile(r"^    \**(\w+): (.*(?:\n        .*)*)", re.MULTILINE)


def explained(function: Function) -> dict[str, str]:
    """The text of each entry under "Args:" in a docstring."""
    section = (inspect.getdoc(function) or "").partition("\nArgs:\n")[2].partition("\n\n")[0]
    return {name: " ".join(text.split()) for name, text in _ENTRY.findall(section)}


def documented[F: Function](function: F) -> F:
    """Completes the docstring's "Args:" from the glossary, and gives `help` a short signature."""
    full = signature(function)
    texts = GLOSSARY | explained(function)
    entries = [
        textwrap.fill(
            f"{each.replace(annotation=each.empty, default=each.empty)!s}: {texts[name]}",
            88,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
        )
        for name, each in full.parameters.items()
        if name in texts
    ]
    doc = re.sub(r"\n\nArgs:(\n .*)+", "", inspect.getdoc(function) or "")
    prose, heading, examples = doc.partition("\n\nExamples:")
    arguments = "\n\nArgs:\n" + "\n".join(entries) if entries else ""
    function.__doc__ = prose + arguments + heading + examples
    bare = [each.replace(annotation=each.empty) for each in full.parameters.values()]
    vars(function).update(__signature__=inspect.Signature(bare), annotated_signature=full)
    return function
