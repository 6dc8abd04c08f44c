"""HTML reports, charts and terminal tables. These modules read run directories, and do not import torch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from grpo.errors import USER_ERRORS, format_error

log = logging.getLogger(__name__)


@contextmanager
def write_report_on_exit(directory: Path, is_enabled: bool) -> Iterator[None]:
    """Write report.html however the run ends. A failure is only logged, so that it does not mask the run's error."""
    try:
        yield
    finally:
        try:
            if is_enabled:
                from grpo.report.run_page import write_report

                write_report(directory)
        except USER_ERRORS as error:
            log.warning("Could not write the report: %s", format_error(error))
