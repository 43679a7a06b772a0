#!/usr/bin/env python3
"""Compares tide's ids and decoded text with those of Hugging Face's `tokenizers`.

It checks each FOLDER, and small tokenizers that it trains with each family's settings and with the rarer ones.
"""
import argparse
import json
import pathlib
import random
import subprocess
import sys
import tempfile
import unicodedata

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

ROOT = pathlib.Path(__file__).resolve().parents[2]
LLAMA3_PATTERN = (r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
                  r"|\s*[\r\n]+|\s+(?!\S)|\s+")
QWEN2_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
QWEN3_5_PATTERN = QWEN2_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT_OSS_PATTERN = "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}{a}{LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
                          for a, b in ["*+", "+*"]) + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SAMPLES = [
    "", " ", "Hello, world!", "I'm sure they'LL say it'ſ John's", "naïve café, Ångström, e\u0301, Straße, İstanbul",
    "日本語のテキスト、中文文本。한국어", "Привет, мир! Γειά σου. مرحبا שלום नमस्ते", "👩‍👩‍👧‍👦 🇯🇵 👍🏽 ❤️ 🫨",
    "def f(x):\n\tif x <= 10:\r\n        return {'a': [1, 2.5e-3]}  # why\n\n\n", "1234567 ٣٤٥ ½ Ⅷ x²",
    "a  b   c    \n  d \t\n", "\u00a0\u0085\u180e \u180e\u2003\u2028\u3000\u200b\ufeff x", "nul\0byte \x04\x1c\x7f",
    "\u1100\u1161\u11a8 \uac00\u11a7 \u212b \ufb01 \uff76\uff9e \u0958 \u09c7\u09be q\u0307\u0323 \u2581a \u2581\u2581 <0x41>",
]
RUNS = [unit * 100_000 + end for unit in [" ", "a", "\n", " \n", "7", "é", "<", "\u0301\u0323"] for end in ["", "x"]]

# Reads one JSON case a line, and answers each with one line.
DRIVER = """
local tide, json, native = require "tide", require "tide.json", require "tide.native"
local tokenizer = tide.tokenizer.load(arg[1])
local function in_parts(text)
  local encode, ids = tokenizer:encoder(), json.array {}
  for first = 1, #text + 999, 999 do
    for _, id in ipairs(encode(first <= #text and text:sub(first, first + 998) or nil)) do ids[#ids + 1] = id end
  end
  return ids
end
for line in io.lines() do
  local case, stream, pieces = native.json_decode(line), tokenizer:stream(), {}
  for i, id in ipairs(case.ids) do pieces[i] = stream(id) end
  print(json.encode("compare", {
    ids = json.array(tokenizer:encode(case.text)), ids_in_parts = in_parts(case.text),
    plain_ids = json.array(tokenizer:encode(case.text, {start = false, special = false})),
    decoded = tokenizer:decode(case.ids), streamed = table.concat(pieces) .. stream(nil),
    without_special = tokenizer:decode(case.ids, {special = false}),
  }))
end
"""


def make_texts(reference, rng, count):
    characters = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    added = [token.content for token in reference.get_added_tokens_decoder().values()]
    marks = [c for c in characters if unicodedata.combining(c) or unicodedata.decomposition(c)]
    pools = [marks, characters[0x300:0x370], characters[0x1100:0x1200], characters, characters[:0x3100], characters[:128], " \n\t\r", "".join(SAMPLES), " ".join(SAMPLES).split(),
             added + [token[:-1] for token in added] + [" "]]
    texts = SAMPLES + RUNS + [path.read_text() for path in sorted(ROOT.glob("docs/*.md"))]
    for _ in range(count):
        parts = [rng.choice(rng.choice(pools)) for _ in range(rng.randrange(40))]
        texts.append("".join(part * rng.choice([1, 1, 1, 2, 5]) for part in parts))
    texts.append("".join(texts[-count:]) * 8)  # long enough for an encoder to cut
    # Every character of the planes in use, where its class decides whether the contraction after it is one token.
    used = [c for c in characters if ord(c) < 0x34000 or 0xE0000 <= ord(c) < 0xE0200]
    return texts + ["".join(f"{c}'s {c}a{c}\u0323A" for c in used[i:i + 64]) for i in range(0, len(used), 64)]


def train(folder, steps, ignore_merges=False, added=(), start=None, normalizer=None, decoder=None, **model):
    """With a decoder, the vocabulary is of characters."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges, **model))
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoder or decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps) if steps else None
    corpus = SAMPLES * 20 + [line for path in sorted(ROOT.glob("docs/*.md")) for line in path.open()]
    alphabet = [] if decoder else pre_tokenizers.ByteLevel.alphabet()
    reserved = ["<unk>"] + [f"<0x{byte:02X}>" for byte in range(256) if byte != 0xF3 or "unk_token" not in model]
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=alphabet, show_progress=False,
                                  special_tokens=reserved if decoder else [])
    tokenizer.train_from_iterator(corpus, trainer)
    description = json.loads(tokenizer.to_str())
    del description["added_tokens"][1:]  # the bytes stay in the vocabulary
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.add_tokens(list(added))
    if start:
        template = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, tokenizer.token_to_id(start))])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    description = json.loads(tokenizer.to_str())
    del description["model"]["merges"][-500:]  # leaves tokens that only ignore_merges reaches
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return folder


def train_variants(work):
    specials = [AddedToken(f"<|{name}|>", special=True) for name in ["begin_of_text", "end_of_text", "eot_id"]]
    flagged = [AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True, normalized=False),
               AddedToken("<r>>", special=True), AddedToken("><l", normalized=False),
               AddedToken("Hel", single_word=True), AddedToken("<both>", lstrip=True, rstrip=True, special=True)]
    llama = [pre_tokenizers.Split(Regex(LLAMA3_PATTERN), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    digits = [pre_tokenizers.Digits(False), pre_tokenizers.ByteLevel(True)]
    rare = [pre_tokenizers.Split(".", "isolated"), pre_tokenizers.Split(Regex(r"\t*"), "isolated")]
    plain_bytes, space = pre_tokenizers.ByteLevel(False, use_regex=False), normalizers.Replace(" ", "▁")
    unspace = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    fallback = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>", "added": specials + flagged,
                "start": "<|begin_of_text|>", "decoder": decoders.Sequence(unspace + [decoders.Strip(" ", 1, 0)])}

    def split(pattern, behavior="isolated", invert=False):
        return [pre_tokenizers.Split(Regex(pattern), behavior, invert), plain_bytes]

    def metaspace(scheme, splits):
        return {"steps": [pre_tokenizers.Metaspace("▁", scheme, splits)], "decoder": decoders.Metaspace("▁", scheme)}

    return [
        train(work / "qwen2-settings", split(QWEN2_PATTERN), normalizer=normalizers.NFC(), added=specials + flagged),
        train(work / "qwen3_5-settings", split(QWEN3_5_PATTERN), normalizer=normalizers.NFC(), added=specials),
        train(work / "gpt_oss-settings", split(GPT_OSS_PATTERN), ignore_merges=True, added=specials),
        train(work / "gemma-settings", [pre_tokenizers.Split(" ", "merged_with_previous")], normalizer=space,
              **fallback | {"decoder": decoders.Sequence(unspace)}),
        train(work / "llama2-settings", [], normalizer=normalizers.Sequence([normalizers.Prepend("▁"), space]), **fallback),
        train(work / "mistral-settings", [pre_tokenizers.Metaspace("▁", "first", False)], **fallback),
        train(work / "nfkc-and-unknown", **metaspace("always", True), normalizer=normalizers.NFKC(), unk_token="<unk>",
              added=flagged),
        train(work / "nfd-and-no-prefix", **metaspace("never", True), normalizer=normalizers.NFD(), ignore_merges=True),
        train(work / "nfkd-and-removed-gaps", split(r"\S+", "removed", True),
              normalizer=normalizers.Sequence([normalizers.NFKD(), normalizers.Replace("ll", "L")])),
        train(work / "merged-with-previous", [pre_tokenizers.Split(" ", "merged_with_previous"), plain_bytes]),
        train(work / "llama3-settings", llama, ignore_merges=True, added=specials, start="<|begin_of_text|>"),
        train(work / "flags-and-prefix-space", digits, added=flagged),
        train(work / "literal-and-empty-splits", rare + [pre_tokenizers.ByteLevel(True)], added=specials),
    ]


def compare(folder, args, driver):
    reference, plain = (Tokenizer.from_file(str(folder / "tokenizer.json")) for _ in range(2))
    plain.encode_special_tokens = True
    rng, cases, expected = random.Random(args.seed), [], []
    for text in make_texts(reference, rng, args.count):
        ids = reference.encode(text).ids
        to_decode = ids[:200] + [rng.randrange(rng.choice([300, reference.get_vocab_size()])) for _ in range(8)]
        decoded = reference.decode(to_decode, skip_special_tokens=False)
        cases.append({"text": text, "ids": to_decode})
        expected.append({"ids": ids, "plain_ids": plain.encode(text, add_special_tokens=False).ids, "decoded": decoded,
                         "ids_in_parts": ids, "streamed": decoded, "without_special": reference.decode(to_decode)})
    lines = subprocess.run([args.tide, "--device", "cpu", driver, folder], check=True, stdout=subprocess.PIPE,
                           input="\n".join(map(json.dumps, cases)).encode()).stdout.splitlines()
    wrong = [(case["text"], [key for key in want if want[key] != got[key]])
             for case, want, got in zip(cases, expected, map(json.loads, lines), strict=True) if want != got]
    print(f"{folder.name}: {len(cases)} texts, {sum(len(want['ids']) for want in expected)} ids, {len(wrong)} differ")
    for text, keys in wrong[:5]:
        print(f"  {', '.join(keys)}: {ascii(text[:100])}")
    return not wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="FOLDER", nargs="*", type=pathlib.Path, help="holds a tokenizer.json")
    parser.add_argument("--tide", default=ROOT / "build/tide")
    parser.add_argument("--count", type=int, default=3000, help="random texts for each tokenizer")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        work = pathlib.Path(name)
        (work / "driver.lua").write_text(DRIVER)
        return all([compare(folder, args, work / "driver.lua") for folder in args.folders + train_variants(work)])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
