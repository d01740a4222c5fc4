"""The stored formats and their newest versions. Every earlier version must stay readable."""

from typing import Final

from embbench.errors import UserError, brief

REPORT_FORMAT: Final = "embbench.report"
CAPTURE_FORMAT: Final = "embbench.capture"
COMPARISON_FORMAT: Final = "embbench.comparison"
SIZE_COMPARISON_FORMAT: Final = "embbench.size-comparison"
HISTORY_FORMAT: Final = "embbench.history"
PARAMS_FORMAT: Final = "embbench.params"
TRACE_FORMAT: Final = "embbench.trace"
OWNERS_HEADING: Final = "[owners]"  # from this line on, a printed plan is TOML
GZIP_MAGIC = b"\x1f\x8b"
VERSIONS = {"report": 1, "spec": 1, "capture": 2, "params": 1}


def check_not_lfs_pointer(start: bytes) -> None:
    if b"version https://git-lfs" in start[:64].replace(b"\0", b""):
        raise UserError("it is a git-lfs pointer, not the file itself; run `git lfs pull`")


def check_version(kind: str, version: object) -> None:
    if not str(version).isdecimal() or int(str(version)) < 1:
        raise UserError(f"the {kind} is damaged: its version is {brief(version)}")
    newest = VERSIONS[kind]
    if int(str(version)) > newest:
        raise UserError(
            f"{kind} version {version} is newer than this embbench reads ({newest}); upgrade it"
        )
