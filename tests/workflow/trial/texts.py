"""A tiny tokenizer, sentences for it, and a tiny decoder."""

import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.workflow.trial.graphs import HIDDEN, VOCABULARY, save

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "café", *(f"w{n}" for n in range(5, VOCABULARY))]
PAD, CLS, SEP = 1, 2, 3


def tokenizer(**settings):
    """Its files, by name. As many do, it comes with a padding of its own to a fixed length."""
    made = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", CLS), ("[SEP]", SEP)]
    )
    made.enable_padding(length=128)
    config = json.dumps({"pad_token": "[PAD]"} | settings)
    return {"tokenizer.json": made.to_str().encode(), "tokenizer_config.json": config.encode()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def sentences(count, seed=0, longest=12):
    rng = np.random.default_rng(seed)
    return "".join(" ".join(rng.choice(WORDS[4:], rng.integers(3, longest))) + "\n" for _ in range(count)).encode()


DECODER = """(int64[batch, new] ids, int64[batch, total] seen, float[batch, past, 32] a, float[batch, past, 32] b)
    => (float[batch, total, 32] values, float[batch, new, 40] y, float[batch, total, 32] keys) {
    x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    keys = Concat<axis = 1>(a, k)  joined = Concat<axis = 1>(b, v)  values = Mul(joined, kept)
    kt = Transpose<perm = [0, 2, 1]>(keys)  scores = MatMul(q, kt)
    real = Cast<to = 1>(seen)  wide = Unsqueeze(real, axis1)  hidden = Sub(one, wide)  bias = Mul(hidden, fill)
    masked = Add(scores, bias)  weights = Softmax(masked)  context = MatMul(weights, joined)
    summed = Add(x, context)  y = MatMul(summed, head)
}"""


def decoder(path, kept=1.0):
    """Its caches leave in another order than they came. `kept` scales one of them, and nothing else."""
    rng, square = np.random.default_rng(0), (HIDDEN, HIDDEN)
    table, wv = rng.normal(size=(VOCABULARY, HIDDEN)).astype("f"), rng.normal(size=square).astype("f")
    weights = {"table": table, "wq": square, "wk": square, "wv": wv, "head": (HIDDEN, VOCABULARY)}
    return save(path, DECODER, **weights, kept=kept, one=1.0, fill=-1e30, axis1=np.array([1]))
