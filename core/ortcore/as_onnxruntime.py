"""Run a Python program, unedited, with ortcore in the place of ONNX Runtime.

usage: python -m ortcore.as_onnxruntime SCRIPT [ARGS]
       python -m ortcore.as_onnxruntime -m MODULE [ARGS]
"""

import os
import runpy
import sys

from ortcore.api.alias import install_as_onnxruntime


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if arguments in ([], ["-m"]):
        sys.exit(__doc__)
    if arguments[0] == "-m":
        install_as_onnxruntime()
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    script = arguments[0]
    if not os.path.exists(script):
        sys.exit(f"ortcore.as_onnxruntime: cannot open {script!r}: no such file")
    if not sys.flags.safe_path:
        # Python put the working folder first; for a script it puts the script's folder there.
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    install_as_onnxruntime()
    sys.argv = arguments
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
