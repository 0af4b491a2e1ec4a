"""The command line."""

import gc
import logging
import os
import sys
from collections.abc import Callable, Sequence

import passglm
from passglm.cli.parser import build_parser
from passglm.results.text import printable

#: 75 is EX_TEMPFAIL, on which schedulers know to try again.
EXIT_STATUS = {passglm.ConvergenceError: 1, passglm.InputError: 2, passglm.TransientError: 75}
EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None, prepare: Callable[[], None] = lambda: None) -> int:
    arguments = vars(build_parser().parse_args(argv))
    try:
        prepare()
        arguments.pop("handler")(**arguments)
    except passglm.PassglmError as error:
        print(f"passglm: error: {printable(str(error))}", file=sys.stderr)
        return next((status for kind, status in EXIT_STATUS.items() if isinstance(error, kind)), 1)
    except MemoryError:
        print("passglm: error: Out of memory. Ask for fewer draws, or fit a smaller model.", file=sys.stderr)
        return EXIT_STATUS[passglm.InputError]
    except KeyboardInterrupt:
        print("passglm: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        pass
    return 0


def run() -> None:
    """The console script. Its output is flushed by now, so it waits neither for threads nor for teardown."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Dask's threads use the cores, and idle BLAS threads spin
    logging.getLogger("distributed.client").disabled = True  # its tracebacks would bury the one-line error
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(1_000_000)  # collecting during imports costs a tenth of a second
    # emcee and Dask do without these, which serve a move, a backend and widgets, and are slow to import.
    if sys.argv[1:2] in (["fit"], ["demo"], ["run"]):
        sys.modules.update({"scipy.stats": None, "h5py": None, "jinja2": None})  # type: ignore[dict-item]
        os._exit(main(prepare=_announce_compiling))
    os._exit(main())


def _announce_compiling() -> None:
    from numba.core import event

    class Announcer(event.Listener):
        has_spoken = False

        def on_start(self, _: object) -> None:
            if not self.has_spoken:
                self.has_spoken = True
                print(
                    "\r" * sys.stderr.isatty() + "passglm: compiling for this machine; later runs reuse it",
                    file=sys.stderr,
                )

        def on_end(self, _: object) -> None:
            """The job's own progress says the rest."""

    event.register("numba:compile", Announcer())
