"""Reading a checkpoint from disk, and validating its index and files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tpembed.checkpoint._storage import _folder, _values
from tpembed.checkpoint._storage._files import DTYPES, Entry, Progress, read_header, sha256_of
from tpembed.checkpoint._storage._limits import check_index_size, read_json
from tpembed.checkpoint._storage._stored import Stored, covers_once
from tpembed.checkpoint._storage._views import concatenated


class Reader:
    def __init__(self, folder: Path) -> None:
        manifest = _folder.read_manifest(folder)
        self.folder = folder
        self.version: int = manifest["version"]
        self.files: dict[str, Any] = manifest["files"]
        self.index_name: str = manifest["index"]
        self._headers: dict[str, dict[str, Entry]] = {}
        self._joined: dict[str, list[str]] = {}
        check_index_size(folder, self.files[self.index_name]["bytes"], len(self.files) - 1)
        self.verify([self.index_name], lambda amount: None)
        path = folder / self.index_name
        self.index: dict[str, Any] = read_json(path)
        try:
            self._check_index()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is not a valid index: {error!r}") from error

    def verify(self, names: Iterable[str], progress: Progress) -> None:
        """Read these files through, and compare them with their checksums."""
        records = {name: self.files[name] for name in names}
        _folder.check_sizes(self.folder, records)
        for name, record in records.items():
            if sha256_of(self.folder / name, progress) != record["sha256"]:
                raise ValueError(f"{self.folder / name} is damaged: its SHA-256 is not the one in {_folder.MANIFEST}")

    def join(self, parts: list[str]) -> str:
        """List one more tensor, which is made of these from top to bottom, and return its name."""
        name, fields = " + ".join(parts), [self.index["tensors"][each] for each in parts]
        shape = [sum(each["shape"][0] for each in fields), *fields[0]["shape"][1:]]
        pieces = [piece for each in fields for piece in each["pieces"]]
        self.index["tensors"][name], self._joined[name] = {**fields[0], "shape": shape, "pieces": pieces}, parts
        return name

    def tensor(self, name: str) -> Stored:
        if name in self._joined:
            return concatenated([self.tensor(each) for each in self._joined[name]], 0)
        if name not in self.index["tensors"]:
            raise ValueError(f"{self.folder / self.index_name} refers to the tensor {name}, but does not list it")
        fields = self.index["tensors"][name]
        if self.checksum(name) is not None:
            raise ValueError(
                f"{self.folder} was saved with trainable_only=True, so it lacks {name.removeprefix('model/')}; load it "
                "into the base model with tpembed.checkpoint.load"
            )
        dtype, pieces = DTYPES[fields["dtype"]], {}
        for piece in fields["pieces"]:
            if piece["file"] not in self._headers:
                self._headers[piece["file"]] = read_header(self.folder / piece["file"])[0]
            entry = self._headers[piece["file"]].get(name)
            if entry is None or (entry.dtype, list(entry.shape)) != (dtype, piece["shape"]):
                raise ValueError(
                    f"{self.folder / piece['file']} does not hold the piece of {name} that the index lists"
                )
            pieces[tuple(piece["offset"])] = entry
        return Stored(name, dtype, tuple(fields["shape"]), pieces)

    def checksum(self, name: str) -> str | None:
        """What is stored in place of a tensor that was left out."""
        return self.index["tensors"][name].get("checksum") if self.version > 1 else None

    def value(self, encoded: Any) -> Any:
        """A decoded value, with its tensors whole and on the CPU."""
        return _values.decode(encoded, lambda name: self.tensor(name).whole())

    def model_tensors(self) -> dict[str, str]:
        """The stored name for each of the model's keys that is a tensor."""
        return {key: name for key, value in self.index["model"].items() if (name := _values.tensor_name(value))}

    def optimizers(self) -> list[dict[str, Any]]:
        """The index's section for each saved optimizer."""
        return [] if self.index["optimizer"] is None else self.index.get("optimizers", [self.index["optimizer"]])

    def _check_index(self) -> None:
        """Validate the index's structure. Its checksum shows only that it is undamaged, not that tpembed wrote it."""
        match self.index:
            case {"tensors": dict(), "model": dict(), "ranks": [_, *_], "transformers": None | {"config": dict()}}:
                pass
            case _:
                raise ValueError("a section is missing or malformed")
        for optimizer in [] if self.index["optimizer"] is None else [self.index["optimizer"], *self.optimizers()]:
            match optimizer:
                case {"class": str(), "state": dict(), "groups": [_, *_] as groups} if all(
                    isinstance(group["params"], list) and isinstance(group["options"], dict) for group in groups
                ):
                    pass
                case _:
                    raise ValueError("the optimizer is malformed")
        if not all(type(rank["replica"]) is int and "extra" in rank and rank["random"] for rank in self.index["ranks"]):
            raise ValueError("a rank is malformed")
        for name, fields in self.index["tensors"].items():
            pieces = [(piece["offset"], piece["shape"]) for piece in fields["pieces"]]
            sizes = [*fields["shape"], *(size for offset, shape in pieces for size in (*offset, *shape))]
            if fields["dtype"] not in DTYPES or not all(type(size) is int and size >= 0 for size in sizes):
                raise ValueError(f"{name} has a bad dtype or shape")
            if self.checksum(name) is None and not covers_once(fields["shape"], pieces):
                raise ValueError(f"the pieces of {name} do not cover it exactly once")
            if not all(piece["file"] in self.files for piece in fields["pieces"]):
                raise ValueError(f"{name} lies in a file that the manifest does not list")
        if unlisted := set(self.model_tensors().values()) - set(self.index["tensors"]):
            raise ValueError(f"{min(unlisted)} is not listed")
