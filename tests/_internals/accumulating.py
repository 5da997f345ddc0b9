"""DeepSpeed 0.18 divides by the number of micro-batches in a hook on each output, which no way to a loss may miss."""

import liger_dist
from tests.compare import assert_close
from tests.engines.support import LEARNING_RATE, Engine, start
from tests.leaving import leave
from tests.support import gradients_of, padded, tiny


def by_labels(model, inputs):
    return model(**inputs).loss


def by_logits(model, inputs):
    logprobs = model(inputs["input_ids"]).logits.log_softmax(-1)
    return logprobs.gather(-1, inputs["input_ids"][..., None]).mean() + (logprobs.exp() * logprobs).sum(-1).mean()


def by_logprobs(model, inputs):
    return liger_dist.logprobs(model, **inputs).sum()


def main():
    device = start()
    inputs = padded([11, 4], device=device)
    for name in ("zero2", "zero3"):
        for loss in (by_labels, by_logits, by_logprobs):
            stock, engine = tiny().to(device), Engine(name, tiny(), device, {"activations": "lean"}, accumulation=2)
            right = gradients_of(stock, loss(stock, inputs))
            for _ in range(2):
                engine.backward_and_step(loss(engine.model, inputs) / 2)
            for key, weight in engine.weights().items():
                found = (stock.get_parameter(key).cpu() - weight) / LEARNING_RATE
                assert_close(found, right[key], 1e-4, f"{name} {loss.__name__} {key}")
    leave()


if __name__ == "__main__":
    main()
