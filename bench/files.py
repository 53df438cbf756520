"""Benchmark results as JSON and CSV."""

import codecs
import csv
import io
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tvmops.bench.results import FORMAT, FrameworkResults, Results, Row, Words
from tvmops.errors import InputError
from tvmops.logs.records import UNDECODABLE, Timing, explain_rejection

Cells = dict[str, object]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # to a spreadsheet


def load(path: Path) -> Results:
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
        return msgspec.json.decode(content, type=Results)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UNDECODABLE as error:
        cause = explain_rejection(content, FORMAT, f"not saved by `tvmops bench --json` ({error})")
        raise InputError(f"{path}: {cause}") from None


def as_json(results: Results) -> bytes:
    return msgspec.json.format(msgspec.json.encode(results)) + b"\n"


def as_csv(results: Results) -> bytes:
    origin: Cells = {"device": results.device, "tvmops": results.tvmops, "tvm": results.tvm}
    lines = [
        origin | {"framework": own.name, "version": own.version, "settings": own.settings} | cells
        for own in results.frameworks
        for cells in _lines(own)
    ]
    lines += [origin | {"framework": name, "lack": why} for name, why in results.absent.items()]
    columns = dict.fromkeys([*origin, *(name for line in lines for name in line)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns))
    writer.writeheader()
    writer.writerows({name: _as_text(cell) for name, cell in line.items()} for line in lines)
    return text.getvalue().encode()


def write(path: Path, content: bytes) -> None:
    """Over a file by renaming, so that a kill or a full disk leaves the earlier one whole."""
    if not path.is_file():
        path.write_bytes(content)
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.draft")
    try:
        draft.write_bytes(content)
        draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _lines(results: FrameworkResults) -> Iterator[Cells]:
    yield from map(_of_row, results.rows)
    for model in results.models:
        others = {
            f"{name}_against_framework": timed.speedup for name, timed in model.timings.items()
        }
        del others["auto_against_framework"]
        yield {**_of_timing(model.name, "waited", model.timings["auto"]), **others}
    for shape in results.shapes:
        yield _of_timing(shape.workload, shape.timing_mode, shape.timing) | {"path": shape.path}
    for name, why in results.still_skipped().items():
        yield {"workload": name, "lack": why}


def _of_row(row: Row) -> Cells:
    cells: Cells = {"workload": row.workload, **Words.of(row.workload)._asdict()}
    cells |= {each.encode_name: getattr(row, each.name) for each in msgspec.structs.fields(row)}
    added = {name: cells.pop(name) for name in ("reason", "is_default")}
    del cells["peers"], cells["quartiles"], cells["peers_left_out"]
    cells |= {"gb_per_s": round(row.gb_per_s, 3), "gflop_per_s": round(row.gflop_per_s, 3)}
    for name, (low, high) in row.quartiles.items():
        cells |= {f"{name}_p25_us": low, f"{name}_p75_us": high}
    for peer, timed in row.peers.items():
        cells |= {f"{peer}_us": timed.native_us, f"{peer}_speedup": timed.speedup}
    return cells | {name: cell for name, cell in added.items() if cell is not msgspec.UNSET}


def _of_timing(subject: str, timing_mode: str, timed: Timing) -> Cells:
    times = {"dispatch_us": timed.tuned_us, "framework_us": timed.native_us}
    return {"workload": subject, "clock": timing_mode, **times, "dispatch_speedup": timed.speedup}


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
