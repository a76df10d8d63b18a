"""Writes and edits the JSON files that the tests give to tpgate."""

import json


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2))
    return path


def update(path, **fields):
    write(path, {**json.loads(path.read_text()), **fields})


def manifest(folder, model, name="case", case=None, **fields):
    case = {"name": name, "prompt": "Hello", "max_new_tokens": 2, **(case or {})}
    return write(folder / f"{name}.json", {"hf_id": str(model), "testcases": [case], **fields})
