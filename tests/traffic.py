"""Seeded, varied requests for a tapped engine."""

import random
from dataclasses import dataclass

SYSTEM = (
    "You are a careful assistant in a library. Answer in one or two plain sentences, and say so "
    "when you do not know. Never invent the title of a book."
)
SENTENCES = [
    "What is the capital of France?",
    "Explain why the sky is blue.",
    "The river rose for three days, and the ferry stayed tied to the bank.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Translate into German: the train leaves at seven.",
    "17 * 23 = 391, and 391 - 58 = ",
    "Écris une phrase sur la pluie à Lyon.",
    "東京は日本の首都です。",
    '{"id": 4, "tags": ["red", "green"], "price": 12.5}',
    "List three uses of copper.",
    "SELECT name FROM users WHERE age > 30 ORDER BY name;",
    "Once upon a time, a fox lived at the edge of a wheat field.",
    "Water boils at a lower temperature on a mountain, because",
    "one two three one two three one two three one two",
]


@dataclass
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float


def chat(tokenizer, text, system=SYSTEM):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(rendered, add_special_tokens=False)


def varied(tokenizer, count, seed=0, longest_answer=16):
    """Chats that share a prefix, plain text, random ids, one repeated token and single tokens."""
    draw, requests = random.Random(seed), []
    for _ in range(count):
        text = " ".join(draw.choices(SENTENCES, k=draw.choice([1, 1, 2, 3, 6])))
        ids = [draw.randrange(len(tokenizer)) for _ in range(draw.randint(2, 60))]
        kinds = [chat(tokenizer, text), tokenizer.encode(text), ids, ids[:1] * len(ids), ids[:1]]
        prompt = draw.choices(kinds, weights=[8, 8, 2, 1, 1])[0][:200]
        new_tokens = draw.randint(1, longest_answer)
        requests.append(Request(prompt, new_tokens, draw.choice([0.0, 0.0, 0.0, 0.8])))
    return requests
