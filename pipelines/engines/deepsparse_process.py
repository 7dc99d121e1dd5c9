"""Our end of the DeepSparse worker: starting it, asking it, and making sure that it ends."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any

from stillshape.errors import StillshapeError
from stillshape.pipelines.engines.deepsparse_install import OFFLINE

_WORKER = Path(__file__).with_name("deepsparse_worker.py")
# By name, since Windows lacks some, and imports this before it is told that DeepSparse needs Linux.
_CRASHES = [each for each in signal.Signals if each.name[3:] in ("SEGV", "BUS", "ILL", "FPE", "ABRT", "TRAP")]


class WorkerProcess:
    def __init__(self, python: Path) -> None:
        self.memory = os.memfd_create("stillshape-deepsparse")  # nameless, so it cannot outlive the two processes
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        reading, writing = os.pipe()
        self._replies = os.fdopen(reading, "rb")
        self._numbers = itertools.count()
        try:
            self._process = subprocess.Popen(
                [python, "-I", _WORKER, str(writing), str(self.memory)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[writing, self.memory],
                env=os.environ | OFFLINE,
                start_new_session=True,  # Ctrl-C interrupts a generation, not the engine
            )
        except OSError as error:
            os.close(self.memory)
            raise StillshapeError(f"Cannot start {python}: {error.strerror}. Install DeepSparse again.") from None
        finally:
            os.close(writing)
        self.close = weakref.finalize(self, _end, os.getpid(), self._process, self.memory, self._replies, self._log)

    def ask(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdin is not None
        number = next(self._numbers)
        with contextlib.suppress(BrokenPipeError):
            request = json.dumps([number, method, arguments]).encode() + b"\n"
            while request:
                request = request[self._process.stdin.write(request) :]
        for line in self._replies:
            answered, error, result = json.loads(line)
            if answered != number:
                continue  # the reply to a request that Ctrl-C abandoned
            if error:
                raise StillshapeError(f"DeepSparse failed to {method} this graph: {error}")
            return result
        raise StillshapeError(self._fate(method))

    def _fate(self, method: str) -> str:
        status, when = self._process.wait(), f"when asked to {method} the graph.{self._last_words()}"
        if status < 0 and -status not in _CRASHES:
            advice = 'Open the pipeline again, or use engine_type="onnxruntime".'
            return f"The DeepSparse worker was killed ({signal.strsignal(-status)}) {when} {advice}"
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        advice = 'It is likely to do so again on this graph and processor: use engine_type="onnxruntime".'
        return f"The DeepSparse engine crashed ({how}) {when} {advice}"

    def _last_words(self) -> str:
        lines = os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace").splitlines()
        errors = [line.strip() for line in lines if "error" in line.lower() or "assert" in line.lower()]
        return f" It said: {errors[0][:400]}." if errors else ""


def _end(owner: int, process: "subprocess.Popen[bytes]", memory: int, *files: IO[bytes]) -> None:
    if os.getpid() != owner:  # a forked child: the worker is still its parent's
        return
    process.kill()
    process.wait()
    os.close(memory)
    for file in filter(None, (process.stdin, *files)):
        file.close()
