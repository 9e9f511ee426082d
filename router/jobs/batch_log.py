"""What is stored of a batch, and how each of its lines comes to be answered exactly once.

Results are stored in parts of the output and error files. They count only once an entry of the batch's log names those
parts and their lines, and only the router that holds the lease can write such an entry. So a router that takes over
runs exactly the lines that no entry names, and whatever else its predecessor stored is in no file.
"""

import time
from contextlib import suppress
from functools import partial

import msgspec

from baton.router.jobs.batch_lines import Result
from baton.router.jobs.files import Files, Parts, StoredFile, file_object, sortable_id
from baton.router.jobs.lease import Lease, until_stored
from baton.router.jobs.stored_format import FORMAT, decode, encode
from baton.router.store.interface import Record, StoreDown
from baton.router.store.quota import GRACE, StoreFull
from baton.router.validation import Json

MAX_LISTED_PROBLEMS = 100
_FILES = {"output": False, "error": True}
"""Each file's name, and whether it has the errors."""


class StoredBatch(msgspec.Struct):
    batch: Json
    format: int = FORMAT


class BatchWork(msgspec.Struct):
    """All that a router needs, beside the batch's record and its input file, to run it."""

    key: str
    """The name of the API key that made it. The next three fields are that key's options."""
    priority: int
    weight: float
    models: tuple[str, ...] | None
    served_models: list[str]
    """The names that were served when it was made. If one of these is missing later, its lines wait for it."""
    output_seconds: float
    default_model: str | None = None
    """The model of lines that name none, if there was only one to choose from when the batch was made."""
    format: int = FORMAT


class BatchEntry(msgspec.Struct):
    changes: Json = {}
    """All fields of the batch that have changed since it was made."""
    lines: list[int] = []
    problems: list[Json] = []
    parts: dict[str, Parts] = {}
    """All the parts that the writing router has added to each file so far."""
    ending: Json | None = None
    """The batch's last changes. Once an entry has them, only the files' records remain to be written."""
    format: int = FORMAT


class BatchLog:
    def __init__(self, files: Files, lease: Lease, record: Record, work: BatchWork, entries: list[bytes]) -> None:
        self.lease = lease
        self.answered: set[int] = set()
        """The numbers of the lines that have a result, whether or not it has been saved yet."""
        self.unsaved_bytes = 0
        self.ending: Json | None = None
        self._files = files
        self._owner = record.owner
        self._made = decode(record.data, StoredBatch).batch
        self._output_seconds = work.output_seconds
        self._changes: Json = {}
        self._problems: list[Json] = []
        self._all_parts: dict[str, dict[str, Parts]] = {name: {} for name in _FILES}
        self._own_parts = {name: Parts.new() for name in _FILES}
        self._unsaved: list[Result] = []
        for entry in entries:
            self._apply(decode(entry, BatchEntry))

    @property
    def batch(self) -> Json:
        return self._made | self._changes

    def _apply(self, entry: BatchEntry) -> None:
        self._changes, self.ending = entry.changes, entry.ending
        self.answered.update(entry.lines)
        self._problems += entry.problems
        for name, parts in entry.parts.items():
            self._all_parts[name][parts.prefix] = parts

    async def write(self, entry: BatchEntry) -> None:
        entry.changes = self._changes | entry.changes
        with suppress(StoreFull):  # The entry was written. It is the parts that a full store refuses.
            await self.lease.append(encode(entry))
        self._apply(entry)

    def add(self, result: Result) -> None:
        self.answered.add(result.number)
        self._unsaved.append(result)
        self.unsaved_bytes += len(result.text)

    async def save(self) -> None:
        """Stores the results that have come since the last call, and renews the lease."""
        results, self._unsaved = self._unsaved, []
        if not results:
            await self.lease.renew()
            return
        # The parts must last until the files that name them expire, and those are made at the latest at `expires_at`.
        lifetime = max(0.0, self._made["expires_at"] - time.time()) + self._output_seconds + 1
        for name, has_errors in _FILES.items():
            data = b"".join(result.text for result in results if result.is_error == has_errors)
            extend = partial(self._own_parts[name].extended, self._files.store, self._owner, data, lifetime, GRACE)
            self._own_parts[name] = await until_stored(extend)
        counts, num_failed = dict(self.batch["request_counts"]), sum(result.is_error for result in results)
        counts["completed"] += len(results) - num_failed
        counts["failed"] += num_failed
        problems = [each.problem for each in results if each.problem][: MAX_LISTED_PROBLEMS - len(self._problems)]
        numbers = [result.number for result in results]
        await self.write(BatchEntry({"request_counts": counts}, numbers, problems, dict(self._own_parts)))
        self.unsaved_bytes -= sum(len(result.text) for result in results)

    async def end(self, status: str, problem: Json | None = None) -> None:
        """Makes files of the results that have been saved, and finishes the batch's record."""
        if self.ending is None:
            now = int(time.time())
            problems = [*filter(None, [problem]), *sorted(self._problems, key=lambda each: each["line"])]
            ending: Json = {"status": status, f"{status}_at": now}
            ending |= {"errors": {"object": "list", "data": problems}} if problems else {}
            ending |= {f"{name}_file_id": sortable_id("file-") for name in _FILES if self._size_of(name)}
            await self.write(BatchEntry({"status": "finalizing", "finalizing_at": now}, ending=ending))
        assert self.ending
        expires_at = min(self._changes["finalizing_at"], self._made["expires_at"]) + self._output_seconds
        files = []
        for name in _FILES:
            if id_ := self.ending.get(f"{name}_file_id"):
                filename = f"{self._made['id']}_{name}.jsonl"
                file = file_object(id_, filename, "batch_output", self._size_of(name), expires_at)
                stored = StoredFile(file, list(self._all_parts[name].values()))
                await until_stored(partial(self._files.add, self._owner, stored))
                files.append(stored)
        await self.lease.append(encode(BatchEntry(self._changes)), encode(StoredBatch(self.batch | self.ending)))
        for stored in files:  # This may take longer than a lease lasts, and only frees room sooner.
            with suppress(StoreDown):
                await self._files.expire_parts_with(stored)

    def _size_of(self, name: str) -> int:
        return sum(parts.num_bytes for parts in self._all_parts[name].values())
