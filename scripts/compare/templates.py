#!/usr/bin/env python3
"""Compares tide's chat templates with Jinja2, as transformers sets it up, on varied conversations.

Each must give the same text, or fail in both. Ids and the assistant's mask are compared too: with
transformers' for a template that has {% generation %}, and otherwise with the mask that ever longer conversations give,
where each one's text starts the next one's.
"""
import argparse
import collections
import itertools
import json
import pathlib
import subprocess
import sys
import tempfile

from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

ROOT = pathlib.Path(__file__).resolve().parents[2]
TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<pad>", "unk_token": "<unk>"}
DRIVER = """
local tide = require "tide"
local tokenizer = tide.tokenizer.load(arg[1])
for line in io.lines() do
  local case = tide.json.decode(line)
  local ok, text = pcall(tokenizer.chat, tokenizer, case.messages, case.options)
  local masked, ids, mask = pcall(tokenizer.encode_chat, tokenizer, case.messages, case.options)
  print(tide.json.encode {[ok and "text" or "error"] = text, [masked and "ids" or "unmasked"] = ids, mask = mask})
end
"""


def tool(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("weather", 'The "weather" in <city> & é 😀\n', ["city"], unit={"type": "string", "enum": ["°C", "it's"]},
         city={"type": "string", "description": "Where"}, days={"type": "number", "default": 1.0, "minimum": 1e-7}),
    tool("plan", "Plans.", [], type={"type": ["string", "null"], "nullable": True, "description": "", "default": None},
         steps={"type": "array", "description": "Each", "items": {
             "type": "object", "properties": {"z": {"type": "integer"}, "A": {"type": "boolean"}}, "required": ["z"]}},
         either={"oneOf": [{"type": "string"}, {"type": "array", "items": {"type": "number"}}], "description": "One"}),
    tool("now", "The time.", []),
]
ARGUMENTS = {"unit": "°C", "city": "São \"Paulo\"\n", "days": 2.0, "id": 12345678901234567890, "more": [1, None, {}, []],
             "exact": False}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments, number):
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def conversations():
    ask, system = say("user", "Hi, what's 2 < 3?"), say("system", " Be brief.\n")
    turns = [ask, say("assistant", "True."), say("user", "\u3000 日本語 👩‍👧 {{ x }} \\n\u00a0\n"), say("assistant", "Да\n\n")]
    results = [say("tool", '{"t": 21}', name="weather", tool_call_id="call00001"),
               say("tool", "noon", name="now", tool_call_id="call00002")]
    yield from ([ask], [system, ask], turns, [system] + turns, turns[:3], [ask, ask], turns[1:], [say("user", "")])
    yield [say("system", "/no_think Ok"), ask, say("assistant", "<think>\nHm.\n</think>\n\nYes"), ask,
           say("assistant", "<think>Again</think>No")]
    yield [ask, say("assistant", "Yes", reasoning_content="Hm.\n", thinking="Hm", reasoning="So")] * 2
    yield [say(m["role"], [{"type": "text", "text": m["content"]}]) for m in [system] + turns]
    yield [say("user", [{"type": "image"}, {"type": "text", "text": "What?"}])]
    for content, arguments in [("", ARGUMENTS), (None, ARGUMENTS), ("Looking.", json.dumps(ARGUMENTS))]:
        calls = [call("weather", arguments, 1), call("now", {}, 2)]
        yield [system, ask, say("assistant", content, tool_calls=calls[:1]), results[0], say("assistant", "21 °C")]
        yield [ask, say("assistant", content, tool_calls=calls), *results]


OPTIONS = [
    {}, {"add_generation_prompt": True}, {"tools": TOOLS}, {"continue_final_message": True},
    {"tools": TOOLS[:1], "add_generation_prompt": True, "enable_thinking": True, "reasoning_effort": "high"},
    {"add_generation_prompt": True, "enable_thinking": False, "documents": [{"title": "T", "text": "x"}]},
]


def render(template, messages, options):
    try:
        return render_jinja_template([messages], chat_template=template, **TOKENS, **options)[0][0]
    except Exception:
        return None


def expected_mask(tokenizer, template, messages, options, text):
    if "endgeneration" in template:
        return tokenizer.apply_chat_template(messages, chat_template=template, return_dict=True, **TOKENS, **options,
                                             return_assistant_tokens_mask=True)["assistant_masks"]
    spans = [(render(template, messages[:i], options | {"add_generation_prompt": True}),
              render(template, messages[:i + 1], options)) for i, m in enumerate(messages) if m["role"] == "assistant"]
    if all(before and after and after.startswith(before) and text.startswith(after) for before, after in spans):
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        return [any(start < len(after) and stop > len(before) for before, after in spans) for start, stop in offsets]


def compare(path, tokenizer, args, driver, totals):
    template = path.read_text()
    unshared = json.loads(json.dumps(list(conversations())))
    cases = list(itertools.product(unshared, OPTIONS))
    lines = [json.dumps({"messages": m, "options": o | TOKENS | {"chat_template": template}}) for m, o in cases]
    answers = subprocess.run([args.tide, "--device", "cpu", driver, args.tokenizer], input="\n".join(lines).encode(),
                             check=True, stdout=subprocess.PIPE).stdout.splitlines()
    wrong = {}
    for (messages, options), got in zip(cases, map(json.loads, answers), strict=True):
        text = render(template, messages, options)
        if text is None and "continue_final_message" in options:
            continue  # transformers also refuses a message that the template has only reformatted
        totals["texts" if text is not None else "refusals"] += 1
        if text != got.get("text") or "the chat template" not in got.get("error", "the chat template"):
            wrong.setdefault("text", []).append(f"{text!r}\n    {got.get('text', got.get('error'))!r}")
        elif text and set(options) <= {"tools"}:
            mask = expected_mask(tokenizer, template, messages, options, text)
            ids = tokenizer(text, add_special_tokens=False)["input_ids"]
            totals["masks"] += mask is not None
            if mask is not None and (got.get("ids"), got.get("mask")) != (ids, list(map(bool, mask))):
                shown = [tokenizer.decode(list(itertools.compress(ids, m))) for m in (mask, got.get("mask", []))]
                wrong.setdefault("mask", []).append(f"{shown[0]!r}\n    {got.get('unmasked', shown[1])!r}")
    for kind, found in wrong.items():
        totals[f"different {kind}s"] += len(found)
        print(f"{path.name}: {len(found)} {kind}s differ, such as\n    {min(found, key=len)}")
    return "text" not in wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=pathlib.Path, help="a folder with any tokenizer")
    parser.add_argument("templates", metavar="TEMPLATE", nargs="+", type=pathlib.Path, help="a .jinja file")
    parser.add_argument("--tide", default=ROOT / "build/tide")
    args = parser.parse_args()
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(args.tokenizer / "tokenizer.json"))
    totals = collections.Counter()
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as driver:
        print(DRIVER, file=driver, flush=True)
        agree = [compare(path, tokenizer, args, driver.name, totals) for path in args.templates]
    print(f"{sum(agree)} of {len(agree)} templates agree: {dict(totals)}")
    return all(agree)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
