"""The `tpembed` command."""

import argparse
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tpembed._meter import Meter
from tpembed._units import in_units
from tpembed.checkpoint import latest
from tpembed.checkpoint._export import MAX_FILE_BYTES, Export, check_options
from tpembed.checkpoint._export._tokenizer import TokenizerChoice
from tpembed.checkpoint._migration import join_gate_and_up
from tpembed.checkpoint._source import saved_source
from tpembed.checkpoint._storage import _folder, _values
from tpembed.checkpoint._storage._files import DTYPES
from tpembed.checkpoint._storage._reader import Reader
from tpembed.distributed.agreement._store import StoreGroup


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        args.run(args)
    except BrokenPipeError:
        return 1
    except (OSError, ValueError) as error:
        print(f"tpembed: error: {_printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tpembed: interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tpembed", description="Work with checkpoints, in one process on the CPU.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    inspect = commands.add_parser("inspect", help="describe a checkpoint, and verify its checksums")
    export = commands.add_parser("export", help="write a checkpoint's model as a folder that transformers loads")
    for command, run in ((inspect, _inspect), (export, _export)):
        command.add_argument("checkpoint", help="a checkpoint, or a run folder for its latest one")
        command.set_defaults(run=run)
        # A later flag could make an abbreviation ambiguous.
        command.allow_abbrev = False
    inspect.add_argument("--tensors", action="store_true", help="list the model's tensors too")
    inspect.add_argument("--no-verify", action="store_true", help="check only that the files have the right sizes")
    export.add_argument("folder", help="where to write")
    export.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as saved")
    export.add_argument("--tokenizer", metavar="FOLDER", help="default: that of the model that the run started from")
    export.add_argument("--max-file-bytes", type=int, default=MAX_FILE_BYTES, metavar="N", help="default: %(default)s")
    return parser


def _inspect(args: argparse.Namespace) -> None:
    reader = _open(args.checkpoint)
    _folder.check_sizes(reader.folder, reader.files)
    if not args.no_verify:
        _verify(reader, reader.files)
    index, names = reader.index, reader.model_tensors()
    tensors = {name: index["tensors"][name] for name in names.values()}
    elements = sum(math.prod(fields["shape"]) for fields in tensors.values())
    dtypes = ", ".join(sorted(set(map(_dtype_name, tensors.values()))))
    replicas = len({rank["replica"] for rank in index["ranks"]})
    size = in_units(sum(record["bytes"] for record in reader.files.values()))
    summary = {
        "checkpoint": reader.folder,
        "format": f"version {reader.version}",
        "saved by": f"{len(index['ranks'])} rank(s), dp={replicas} x tp={len(index['ranks']) // replicas}",
        "model": f"{len(tensors)} tensors, {elements:,} elements, {dtypes}",
        "transformers": index["transformers"]["config"].get("model_type") if index["transformers"] else "no",
        "optimizer": index["optimizer"]["class"] if index["optimizer"] else "none",
        "extra": _shortened(repr(_values.decode(index["ranks"][0]["extra"], lambda name: _outline(reader, name)))),
        "files": f"{len(reader.files)}, {size}, checksums {'not checked' if args.no_verify else 'verified'}",
    }
    for label, value in summary.items():
        print(f"{label:14}{_printable(value)}")
    if args.tensors:
        width = max(map(len, names), default=0)
        for key, name in names.items():
            fields, owner = tensors[name], name.removeprefix("model/")
            storage = f"{len(fields['pieces'])} piece(s)" if owner == key else f"tied to {owner}"
            print(_printable(f"{key:{width}}  {_dtype_name(fields):9} {fields['shape']!s:16} {storage}"))


def _export(args: argparse.Namespace) -> None:
    dtype = None if args.dtype is None else getattr(torch, args.dtype)
    check_options(dtype, args.max_file_bytes)
    reader = _open(args.checkpoint)
    if reader.index["transformers"] is None:
        raise ValueError(f"{reader.folder} is not of a transformers model, so there is no config.json to write")
    if reader.index["transformers"]["config"].get("model_type") == "phi3":
        join_gate_and_up(reader)
    # Only the model's files, so that weights can be rescued from a checkpoint whose other files are damaged.
    pieces = [piece for name in reader.model_tensors().values() for piece in reader.index["tensors"][name]["pieces"]]
    _verify(reader, sorted({piece["file"] for piece in pieces}))
    tokenizer = TokenizerChoice(args.tokenizer, saved_source(reader.index["transformers"]))
    with Export(StoreGroup("export"), args.folder, tokenizer) as export:
        export.plan(reader, dtype, args.max_file_bytes)
        with Meter("writing", export.bytes) as meter:
            export.write(meter.advance)
    print(_printable(f"exported {reader.folder} to {args.folder}"))


def _open(path: str) -> Reader:
    folder = _folder.expanded(path)
    return Reader(folder if (folder / _folder.MANIFEST).exists() else latest(path) or folder)


def _verify(reader: Reader, names: Iterable[str]) -> None:
    with Meter("verifying", sum(reader.files[name]["bytes"] for name in names)) as meter:
        reader.verify(names, meter.advance)


class _Outline(str):
    """Stands in for a tensor or array, which need not be read to be described."""

    def __repr__(self) -> str:
        return str(self)

    def numpy(self) -> "_Outline":
        return self


def _outline(reader: Reader, name: str) -> Any:
    stored = reader.tensor(name)
    return _Outline(f"<{str(stored.dtype).removeprefix('torch.')} {list(stored.shape)}>")


def _dtype_name(fields: dict[str, Any]) -> str:
    return str(DTYPES[fields["dtype"]]).removeprefix("torch.")


def _shortened(text: str) -> str:
    return text if len(text) <= 300 else text[:297] + "..."


def _printable(value: object) -> str:
    """Escape newlines and other unprintable characters, so that a name from a file cannot control the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(value))
