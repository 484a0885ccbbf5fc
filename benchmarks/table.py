"""Prints the benchmark's tables from its logs, which may be of several or unfinished commands."""

import fileinput
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks import drafts
from benchmarks.rows import CHECKOUT_TARGET, DRAFT_TARGETS, OFFLOAD_TARGET, ROWS, TARGETS, Row

type Record = dict[str, Any]  # engine, model, options, case, and then figures
type Values = dict[tuple[str, str, str], list[Any]]  # by engine, case and key

PEERS = {"vllm": "vLLM", "checkout": "Checkout"}


def read(lines: Iterable[str]) -> list[Record]:
    """Returns the records in a log, where a line may start with another's progress bar."""
    found = (line[line.find('{"engine"') :] for line in lines if '{"engine"' in line)
    return [json.JSONDecoder().raw_decode(text)[0] for text in found]


def tables(records: Iterable[Record]) -> str:
    """Returns a table for each model, set of options and peer. Repeats give their median."""
    runs: dict[tuple[str, str], Values] = defaultdict(lambda: defaultdict(list))
    for record in records:
        values = runs[record["model"], json.dumps(record["options"], sort_keys=True)]
        for key, value in record.items():
            values[record["engine"], record["case"], key].append(value)
    parts = []
    for (model, options), values in runs.items():
        parts.append("\n".join([f"{model}, with {options}", *_notes(values)]))
        engines = {engine for engine, _, _ in values}
        for peer in [peer for peer in PEERS if peer in engines] or ["vllm"]:
            parts.append("\n".join(_table(model, json.loads(options), peer, values)))
    return "\n\n".join(parts)


def _notes(values: Values) -> Iterator[str]:
    for (engine, case, key), found in values.items():
        if key == "error":
            yield f"- {engine} failed in {case}: {found[-1]}"
        elif key == "version":
            yield f"- {engine} is version {found[-1]}, from {values[engine, case, 'path'][-1]}."
        elif key == "compiled":
            yield f"- Programs that {engine} compiled after a start: {max(found)}."
        elif (case, key) == ("offload", "seconds") and (engine, "recompute", key) in values:
            gain = statistics.median(values[engine, "recompute", key]) / statistics.median(found)
            target = f" The target is {OFFLOAD_TARGET}x." * (engine == "jaxllm")
            yield f"- With offload, {engine} has {gain:.2f}x its own speed without.{target}"
        elif key == "drafted_per_step":
            yield _draft_note(engine, case, values)
        elif key == "device":
            read, flops = (values[engine, case, f"{each}_per_s"][-1] for each in ("bytes", "flops"))
            yield f"- The {found[-1]} reached {read / 1e12:.2f} TB/s, {flops / 1e12:.1f} TFLOP/s."


def _draft_note(engine: str, case: str, values: Values) -> str:
    length, drafted = (
        statistics.median(values[engine, case, key])
        for key in ("acceptance_length", "drafted_per_step")
    )
    note = f"- In {case}, {engine} drafted {drafted:.2f} tokens a step, with a synthetic"
    note += f" acceptance length of {length:.2f}."
    row = next(row for row in ROWS if row.case == case)
    if plain := values.get((engine, drafts.CASES[case].plain, row.key)):
        target = DRAFT_TARGETS.get(case) if engine == "jaxllm" else None
        own = statistics.median(values[engine, case, row.key])
        ratio = _ratio(row, own, statistics.median(plain), target)
        note += f" It has {ratio} its own speed without drafts."
        note += f" The target is {target}x." if target else ""
    return note


def _table(model: str, options: dict[str, Any], peer: str, values: Values) -> Iterator[str]:
    yield f"| Model | Case | Unit | jaxllm | {PEERS[peer]} | Speed ratio | Target | Floor |"
    yield "| --- | --- | --- | --: | --: | --: | --: | --: |"
    label = model
    for row in ROWS:
        found = (values.get((engine, row.case, row.key)) for engine in ("jaxllm", peer, "floor"))
        ours, theirs, floor = (statistics.median(each) if each else None for each in found)
        if ours is None and theirs is None:
            continue
        target = CHECKOUT_TARGET if peer == "checkout" else _target(model, options, row)
        cells = [label, row.case, row.unit, _number(ours), _number(theirs)]
        cells += [_ratio(row, ours, theirs, target), f"{target:g}x" if target else ""]
        yield f"| {' | '.join([*cells, _number(floor)])} |"
        label = ""


def _target(model: str, options: dict[str, Any], row: Row) -> float | None:
    if "shrink" in options:
        return None
    fp8_cache = options.get("engine", {}).get("kv_cache_dtype", "").startswith("fp8")
    return TARGETS.get((model.lower().removesuffix("-vision"), fp8_cache), {}).get(
        f"{row.case}.{row.key}"
    )


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 1000 else 2}f}"


def _ratio(row: Row, ours: float | None, theirs: float | None, target: float | None) -> str:
    if ours is None or theirs is None or min(ours, theirs) <= 0:  # noise can make a step negative
        return ""
    ratio = ours / theirs if row.more_is_better else theirs / ours
    return f"{ratio:.{3 if round(ratio, 2) == target else 2}f}x"  # rounding must not hide a miss


if __name__ == "__main__":
    with fileinput.input(encoding="utf-8", errors="replace") as log:
        print(tables(read(log)))
