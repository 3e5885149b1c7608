"""The command line. Exit status: 0 good, 1 a fault was found, 2 wrong usage."""

from __future__ import annotations

import argparse
import atexit
import gc
import json
import sys
from collections.abc import Sequence

import hfsavefix
from hfsavefix import options
from hfsavefix.log import logger


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="hfsavefix", description="Make Trainer.save_model() write the whole model.")
    parser.add_argument("--version", action="version", version=hfsavefix.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    status = commands.add_parser("status", help="say what apply() does on the installed packages")
    status.set_defaults(command=_status)
    selftest = commands.add_parser("selftest", help="train a tiny model on each backend, with and without the fixes")
    selftest.set_defaults(command=_selftest)
    selftest.add_argument("--dir", metavar="FOLDER", help="save on this mount, and say what it cannot do")
    check = commands.add_parser("check", help="say whether a folder loads as a complete model, and if not, why")
    check.set_defaults(command=_check)
    check.add_argument("path", metavar="PATH", help="the folder or URL of a model, a checkpoint or a run")
    check.add_argument("--deep", action="store_true", help="also read the data: digests, NaN and infinity")
    check.add_argument("--base", metavar="MODEL", help="folder or Hub name with which an adapter is compared")
    for command in (status, selftest, check):
        command.add_argument("--json", action="store_true", help="print JSON")

    recover = commands.add_parser("recover", help="turn a checkpoint or a badly saved folder into a model")
    recover.set_defaults(command=_recover)
    recover.add_argument(
        "src", metavar="SRC", help="the folder or URL of a run, a checkpoint or a model, or one weight file"
    )
    recover.add_argument("dst", metavar="DST")
    recover.add_argument(
        "--base",
        metavar="MODEL",
        help="folder or Hub name that supplies a missing config and tokenizer, or the weights to merge into",
    )
    recover.add_argument("--best", action="store_true", help="take the run's best checkpoint, not its latest save")
    recover.add_argument("--merge-lora", action="store_true", help="merge an adapter into the weights of its base")
    recover.add_argument("--overwrite", action="store_true", help="replace a model that is in DST")

    run = commands.add_parser(
        "run",
        help="run an unedited script, module or command with the fixes",
        usage="%(prog)s [OPTIONS] [-m] PROGRAM [ARGS ...]",
        allow_abbrev=False,  # or argparse refuses an argument of the program's that begins two options of ours
    )
    run.set_defaults(command=_run)
    run.add_argument("--skip", action="append", default=[], metavar="FIX", help="leave this fix off")
    run.add_argument("--strict", action="store_true", help="stop on unknown code, or on a bug in hfsavefix")
    for command in (recover, run):
        command.add_argument("--dtype", choices=options.DTYPES, help="cast floating weights")
        command.add_argument("--max-shard-size", metavar="SIZE", help="limit on each weight file, such as 5GB")
    run.add_argument("--timeout", type=float, metavar="SECONDS", help="how long a save waits for the other ranks")
    run.add_argument("--writers", type=int, metavar="N", help="how many ranks write a sharded model (one per node)")
    run.add_argument("--save-at-end", action="store_true", help="also save when train() ends")
    run.add_argument("--auto-resume", action="store_true", help="resume by itself, and checkpoint on SIGTERM")
    run.add_argument("--mirror", metavar="URL", help="keep a copy of checkpoints and saves there, and resume from it")
    run.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module, as with python -m")
    # One positional, since argparse drops a "--" between two.
    run.add_argument("words", nargs=argparse.REMAINDER, metavar="PROGRAM", help="a script, or a command like torchrun")
    return parser


def entry_point() -> int:
    """Runs `main`, with shortcuts that are safe only in a process of our own."""
    if sys.argv[1:2] in (["check"], ["recover"]):
        # transformers would import these if it found them: seconds, and DeepSpeed prints to stdout.
        sys.modules.update(dict.fromkeys(("deepspeed", "torch_xla", "bitsandbytes")))  # type: ignore[arg-type]
        # Importing torch makes millions of objects and no garbage; tensors are freed by reference counting.
        gc.disable()
        atexit.register(gc.freeze)
    return main()


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    # DeepSpeed's launcher takes us for the script, and puts the script's first argument before "run".
    has_rank = argv[1:2] == ["run"] and argv[0].startswith(("--local_rank=", "--local-rank="))
    local_rank = [argv.pop(0)] if has_rank else []
    args = _parser().parse_args(argv, argparse.Namespace(local_rank=local_rank))
    return args.command(args)


def _fail(message: object, code: int) -> int:
    print(f"hfsavefix: {message}", file=sys.stderr)
    return code


def _status(args: argparse.Namespace) -> int:
    statuses = hfsavefix.apply()
    if args.json:
        print(json.dumps({fix: status._asdict() for fix, status in statuses.items()}, indent=2))
    else:
        for fix, status in statuses.items():
            print(f"{fix:<17}{status.state:<16}{status.reason}")
    return 0


def _selftest(args: argparse.Namespace) -> int:
    from hfsavefix.selftest.report import selftest

    return selftest(args.json, args.dir)


def _check(args: argparse.Namespace) -> int:
    from hfsavefix.offline import mirrors

    if mirrors.is_url(args.path) and (args.deep or args.base):
        return _fail(mirrors.NEEDS_THE_WEIGHTS, 2)
    report = hfsavefix.check(args.path, args.base, deep=args.deep)
    print(json.dumps(report.as_dict(), indent=2) if args.json else report)
    return 0 if report.ok else 1


def _recover(args: argparse.Namespace) -> int:
    try:
        options.parse(args.dtype, args.max_shard_size)
    except ValueError as error:
        return _fail(error, 2)
    try:
        hfsavefix.recover(
            args.src,
            args.dst,
            args.base,
            args.dtype,
            overwrite=args.overwrite,
            max_shard_size=args.max_shard_size,
            merge_lora=args.merge_lora,
            best=args.best,
        )
    except ModuleNotFoundError as error:
        return _fail(f"recover needs torch and transformers; {error.name} is not installed", 2)
    except hfsavefix.SaveError as error:
        return _fail(error, 1)
    return 0


def _run(args: argparse.Namespace) -> int:
    from hfsavefix.launch import command as launching
    from hfsavefix.shim import registry

    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        return _fail("run needs a script, module or command", 2)
    program, *arguments = words
    names = ("skip", "strict", "dtype", "max_shard_size", "timeout", "save_at_end", "writers", "auto_resume", "mirror")
    chosen = {name: getattr(args, name) for name in names}
    try:
        command = [*launching.python(), "-m", program] if args.is_module else launching.command_for(program)
        is_script = len(command) > 1  # a command's first argument is often its subcommand
        command += [*args.local_rank, *arguments] if is_script else [*arguments, *args.local_rank]
        logger.disabled = True  # this apply() only checks; the program's own gives the warnings
        hfsavefix.apply(**chosen)
        print(f"hfsavefix: {hfsavefix.__version__} is active in {program}", file=sys.stderr, flush=True)
        launching.become(command, {**chosen, "mirror": registry.options.mirror})
    except ValueError as error:
        return _fail(error, 2)
    except hfsavefix.SaveError as error:
        return _fail(error, 1)
    except OSError as error:
        return _fail(f"cannot run {program}: {error.strerror}", 2)
