"""`sidecar suggest --write`."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from difflib import unified_diff
from pathlib import Path

from sidecar.advice.config_file import ConfigFile
from sidecar.advice.fleet import nest
from sidecar.advice.nesting import remarks_on
from sidecar.advice.remark import FINDING
from sidecar.advice.suggestion import Proposal, as_duration
from sidecar.cli.check import describe_remark
from sidecar.cli.console import DIM, GREEN, RED, paint, printable, read_input, show
from sidecar.cli.main import EXIT_FAILURE, CommandError
from sidecar.core.lifecycle.cluster_info import INBOUND


def write_back(proposals: list[Proposal], names: Sequence[str], quiet: bool) -> list[Proposal]:
    """Return those that have a file. No file is touched until all have been edited and read back."""
    files = [ConfigFile(name, read_input(name)) for name in dict.fromkeys(names)]
    chosen = _proposals_for(files, proposals)
    if unwritten := [each for each in proposals if not any(each is own for own in chosen)]:
        left = [each.service for each in unwritten]
        chosen[0].notes.append(f"Not written, having no --write: {', '.join(left)}.")
    for route in (route for each in unwritten for route in each.routes):
        route.suggested_ms, route.is_pinned = None, True
    for file, proposal in zip(files, chosen, strict=True):
        file.adopt(proposal)
    nest(proposals)
    edited = [file.with_limits(proposal) for file, proposal in zip(files, chosen, strict=True)]
    _replace([(old, new) for old, new in zip(files, edited, strict=True) if new.data != old.data])
    if not quiet:
        show(line for each in zip(files, edited, chosen, strict=True) for line in _report(*each))
        configs = [file.traced for file in edited]
        remarks = (remark for config in configs for remark in remarks_on(config, configs))
        show(line for remark in remarks if remark.level == FINDING for line in describe_remark(remark))
    return chosen


def _proposals_for(files: list[ConfigFile], proposals: list[Proposal]) -> list[Proposal]:
    """A file is for the `service` that it names or, if it names none, that of its own name."""
    if len(files) == len(proposals) == 1 and not files[0].stated_service:
        return proposals
    by_service, taken = {each.service: each for each in proposals}, dict[str, str]()
    for file in files:
        if file.service not in by_service:
            advice = "" if file.stated_service else ": write `service:` in it"
            problem = (
                f"{file.name} is for {file.service}, but the counts are those of {', '.join(by_service)}"
            )
            raise CommandError(printable(problem + advice))
        if taken.setdefault(file.service, file.name) != file.name:
            raise CommandError(
                printable(f"{taken[file.service]} and {file.name} are both for {file.service}")
            )
    return [by_service[file.service] for file in files]


def _replace(files: list[tuple[ConfigFile, ConfigFile]]) -> None:
    """Each is written beside the old one and then renamed, so that no reader ever sees half of it."""
    with ExitStack() as cleanup:
        ready = []
        try:
            for old, new in files:
                path = Path(old.name).resolve()
                with path.open("r+b") as current:  # a rename would get past a file that is read-only
                    if current.read() != old.data:
                        raise CommandError(f"{old.name} has just been changed: run this again", EXIT_FAILURE)
                handle, name = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
                cleanup.callback(Path(name).unlink, missing_ok=True)
                with open(handle, "wb") as file:
                    status = path.stat()
                    with suppress(PermissionError):
                        os.fchown(handle, status.st_uid, status.st_gid)
                    os.fchmod(handle, status.st_mode)
                    file.write(new.data)
                    file.flush()
                    os.fsync(handle)
                ready.append((old, name, path))
            for old, name, path in ready:  # noqa: B007 (an error names it)
                os.replace(name, path)
        except OSError as error:
            raise CommandError(f"{old.name}: cannot write the file: {error.strerror}", EXIT_FAILURE) from None


def _report(old: ConfigFile, new: ConfigFile, proposal: Proposal) -> Iterator[str]:
    yield from (paint(f"# {printable(note)}", DIM) for note in proposal.notes)
    for each in proposal.routes:
        if each.key or each.address:
            where = "" if each.direction == INBOUND else f"{each.upstream} > "
            said = f"{each.address}" if each.address else f"{each.key}: {as_duration(each.limit_ms)}"
            yield paint(printable(f"#   {where}{said} ({each.comment})"), DIM)
    if new.data == old.data:
        yield f"{old.name}: nothing to change"
    for line in unified_diff(old.text.splitlines(), new.text.splitlines(), old.name, new.name, lineterm=""):
        text = "\t".join(map(printable, line.split("\t")))
        yield paint(text, GREEN if line.startswith("+") else RED) if line[0] in "+-" else text
