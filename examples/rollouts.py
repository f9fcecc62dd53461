"""Train distilgpt2 while two other processes generate text with its newest weights.

    python examples/rollouts.py                                  # through shared memory
    python examples/rollouts.py --place runs/live --resume runs/state
    python examples/rollouts.py --place runs/live --serve 0.0.0.0:7000    # on one machine
    python examples/rollouts.py --follow http://trainer:7000              # on each of the others

The trainer keeps float32 weights and publishes them as bfloat16. Through a folder it sends only
the bits that changed. With --resume, a second channel stores the trainer's checkpoints, so you can
kill the program and restart it from the last one. With --serve and --follow, set the same
FLOAT_ARRAY_TOKEN on all machines. rollouts_network.py simulates such machines. This example needs
transformers. On Windows and macOS it also needs --place, because a channel in memory needs Linux.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel

import float_array as fa

PATIENCE = 600  # seconds that a follower waits for a new version


def say(text: str) -> None:
    os.write(
        sys.stdout.fileno(), f"{text}\n".encode()
    )  # a single write, so lines do not interleave


def generate(name: str, channel: fa.Channel, args: argparse.Namespace) -> None:
    """Generate text with the channel's latest weights, skipping versions published meanwhile."""
    torch.set_num_threads(1)
    config, tokenizer = (kind.from_pretrained(args.model) for kind in (AutoConfig, AutoTokenizer))
    policy = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    prompt = tokenizer("A channel is", return_tensors="pt")
    for number, weights in channel.follow(timeout=PATIENCE):
        fa.to_torch(weights, out=policy.state_dict())
        if fa.digest(policy.state_dict()) != weights.metadata["digest"]:
            sys.exit(f"{name}: version {number} is not what the trainer published")
        ids = policy.generate(**prompt, max_new_tokens=8, do_sample=True, pad_token_id=0)
        say(f"{name}: version {number}, same digest: {tokenizer.decode(ids[0])!r}")
        if int(weights.metadata["step"]) >= args.steps:
            return


def publish(
    channel: fa.Channel, model: GPT2LMHeadModel, step: int, args: argparse.Namespace
) -> None:
    weights = fa.cast(model.state_dict(), "bfloat16")
    # A real trainer needs neither the digest nor `result()`. They only check what was sent.
    notes = {"step": str(step), "digest": fa.digest(weights)}
    number = channel.publish(weights, metadata=notes, side_files_from=args.side_files).result()
    if args.place is None:
        sent = sum(2 * tensor.numel() for tensor in model.parameters())  # tied weights count once
    else:
        folder = args.place / str(number)
        sent = min(file.stat().st_size for file in folder.glob("model.*"))
    say(f"trainer: step {step} is version {number}: sent {sent:,} of {weights.nbytes:,} bytes")


def train(channel: fa.Channel, args: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.rate)
    text = AutoTokenizer.from_pretrained(args.model)(str(fa.Channel.__doc__) * 4)["input_ids"]
    checkpoints, done = args.resume and fa.Channel(args.resume, keep=1), 0
    if checkpoints and checkpoints.versions():
        done, weights = checkpoints.get()
        state = fa.to_torch(weights.to_nested())
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        say(f"trainer: going on from step {done}")
    publish(channel, model, done, args)
    for step in range(done + 1, args.steps + 1):
        time.sleep(args.pause)
        batch = torch.tensor([text[step * 7 % 64 :][:64]])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        publish(channel, model, step, args)
        if checkpoints and step % args.every == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            checkpoints.publish(state, version=step)  # written while training continues
    if checkpoints:
        checkpoints.close()


def train_and_serve(args: argparse.Namespace) -> None:
    host, _, port = args.serve.rpartition(":")
    with (
        tempfile.TemporaryDirectory() as side_files,
        fa.Channel(args.place, deltas=args.place is not None) as channel,
        channel.serve(host, int(port), token=os.environ["FLOAT_ARRAY_TOKEN"]) as server,
    ):
        if args.place is not None:  # with these files, a mirror of a version is a whole model
            args.side_files = side_files
            for kind in (AutoConfig, AutoTokenizer):
                kind.from_pretrained(args.model).save_pretrained(side_files)
        say(f"trainer: serving at http://{server.url.rpartition('@')[2]}")
        train(channel, args)
        say("trainer: done. Stop the server with Ctrl-C.")
        while True:
            time.sleep(3600)


def follow(args: argparse.Namespace) -> None:
    token = quote(os.environ["FLOAT_ARRAY_TOKEN"], safe="")
    generate("follower", fa.Channel(args.follow.replace("://", f"://:{token}@", 1)), args)


def main() -> None:
    parser = argparse.ArgumentParser(description=str(__doc__).splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--place", type=Path, help="a folder to publish deltas to")
    parser.add_argument("--resume", help="a folder for the trainer's own checkpoints")
    parser.add_argument("--every", type=int, default=4, help="steps between those")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rate", type=float, default=1e-6, help="as is usual in RL")
    parser.add_argument("--pause", type=float, default=0, help="seconds to wait before each step")
    parser.add_argument("--serve", metavar="HOST:PORT", help="only train, and serve the channel")
    parser.add_argument("--follow", metavar="URL", help="only generate, with a served channel")
    parser.set_defaults(side_files=None)
    args = parser.parse_args()
    if args.serve or args.follow:
        if not os.environ.get("FLOAT_ARRAY_TOKEN"):
            parser.error("set FLOAT_ARRAY_TOKEN to the same secret on all machines")
        return train_and_serve(args) if args.serve else follow(args)

    # Any start method works. Fork is the fastest, but only Linux has a safe one.
    context = multiprocessing.get_context("fork") if sys.platform == "linux" else multiprocessing
    with fa.Channel(args.place, deltas=args.place is not None) as channel:
        followers = [
            context.Process(target=generate, args=(f"follower {i}", channel, args), daemon=True)
            for i in range(2)
        ]
        for follower in followers:
            follower.start()
        train(channel, args)
    for follower in followers:
        follower.join()
    sys.exit(any(follower.exitcode for follower in followers))


if __name__ == "__main__":
    main()
