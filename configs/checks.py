"""Your own ways to judge an embedding model: one for `measure`, which int8-cpu.yaml names, and one for `accept`."""

import numpy as np

Samples = list[dict[str, np.ndarray]]


def similarity_shift(inputs: Samples, original: Samples, candidate: Samples) -> float:
    """By how much the similarity of two sentences moves, on average."""
    before, after = _embeddings(inputs, original), _embeddings(inputs, candidate)
    return float(np.abs(after @ after.T - before @ before.T).mean())


def embeddings_agree(inputs: Samples, original: Samples, candidate: Samples) -> bool:
    """Each sentence's embedding points the same way as before."""
    cosines = (_embeddings(inputs, original) * _embeddings(inputs, candidate)).sum(axis=-1)
    return bool(cosines.min() >= 0.98)


def _embeddings(inputs: Samples, outputs: Samples) -> np.ndarray:
    """One for each sentence: the mean of its tokens, at unit length."""
    pairs = zip(inputs, outputs, strict=True)
    sums = np.concatenate([(got["last_hidden_state"] * fed["attention_mask"][..., None]).sum(1) for fed, got in pairs])
    return sums / np.linalg.norm(sums, axis=-1, keepdims=True)
