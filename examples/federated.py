"""Federated averaging on scikit-learn's handwritten digits.

Each worker process trains on its own share of the images, and returns only its weights. The parent
process averages them after each round, and saves a checkpoint while the next round runs.

    python examples/federated.py [--workers 4] [--rounds 20] [--checkpoint digits.safetensors]
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import float_array as fa
from float_array.training import SGD, Network, activation, cross_entropy, dense, layer_norm

BATCH = 32
EPOCHS = 2  # per worker and round
GOAL = 0.95


def build() -> Network:
    layers = [
        dense("hidden", 64, 128, rng=0),
        layer_norm("norm", 128),
        activation("relu"),
        dense("out", 128, 10, rng=1),
    ]
    return Network(layers, cross_entropy, SGD(0.05, momentum=0.9, weight_decay=1e-4))


def train_locally(
    weights: dict[str, np.ndarray], images: np.ndarray, labels: np.ndarray, seed: int
) -> fa.WeightMap:
    """Train from `weights` on one worker's images for one round, and return the new weights."""
    network = build()
    network.import_weights(weights)
    rng, steps = np.random.default_rng(seed), []
    for _ in range(EPOCHS):
        for rows in np.array_split(rng.permutation(len(images)), -(-len(images) // BATCH)):
            steps.append(network.train({"input": images[rows], "labels": labels[rows]}))
    for step in steps:
        step.wait()  # a step that failed raises here
    return network.export_weights().wait()


def main() -> None:
    from sklearn.datasets import load_digits  # imported late, so that workers skip it

    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--workers", type=int, default=4, choices=range(1, 33), metavar="1..32")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--checkpoint", default="digits.safetensors")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds is at least 1")

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    held_out, rest = np.split(np.random.default_rng(0).permutation(len(images)), [360])
    rows_of = np.array_split(rest, options.workers)
    shares = [(fa.FloatBuffer(images[rows]), fa.FloatBuffer(labels[rows])) for rows in rows_of]
    parts = [len(rows) / len(rest) for rows in rows_of]

    network = build()

    def accuracy(weights: fa.WeightMap) -> float:
        network.import_weights(weights)
        output = network.predict({"input": images[held_out]})["output"].data()
        return float(np.mean(output.argmax(axis=1) == labels[held_out]))

    weights, saves = network.export_weights(), []
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the worker processes share the cores
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        for number in range(1, options.rounds + 1):
            # `submit` does not block: each call starts when its input weights are ready.
            trained = [
                fa.submit(train_locally, weights, *share, number, returns=weights, executor=pool)
                for share in shares
            ]
            before, weights = weights, fa.average(trained, parts).materialize()
            saves.append(
                fa.save_async(weights, options.checkpoint, metadata={"round": str(number)})
            )
            print(f"before round {number}: {accuracy(before):.1%}")
        for save in saves:
            save.result()

    final = accuracy(fa.load(options.checkpoint))
    print(f"{options.checkpoint}: {final:.1%} of {len(held_out)} held-out digits")
    if final <= GOAL:
        sys.exit(f"That does not pass {GOAL:.0%}. Try more rounds.")


if __name__ == "__main__":
    main()
