"""Arguments and exit status. It imports nothing heavy, so that `--help` is instant."""

import argparse
import pkgutil
import sys
from collections.abc import Sequence

from maskedrl import __version__
from maskedrl.errors import Stopped, UserError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="maskedrl", description="Continual offline RL: one network, task after task, nothing forgotten."
    )
    parser.add_argument("--version", action="version", version=f"maskedrl {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, module: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        added.set_defaults(handler=f"maskedrl.cli.{module}:{name}_command")
        return added

    demo = command("demo", "demo", "collect data, then learn Hopper, Walker2d and HalfCheetah in turn")
    demo.add_argument("--out", metavar="DIR", help="default: runs/demo; a repeated demo goes to DIR-2, ...")
    demo.add_argument(
        "--steps", type=int, metavar="N", help="diffuser updates per task; all else scales with it"
    )

    train = command("train", "commands", "learn the tasks of a config file that a run still lacks")
    train.add_argument("config", metavar="CONFIG", help="a TOML file")
    train.add_argument("--out", metavar="DIR", required=True, help="a new folder, or a run to continue")

    evaluate = command("eval", "commands", "play every learned task of a run")
    evaluate.add_argument("run", metavar="DIR", help="a folder that train or demo wrote")
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print the scores as JSON")
    evaluate.add_argument("--video", metavar="DIR", help="film each task's first episode into this folder")

    release = command("release", "commands", "free a task's smallest weights, for good, for later tasks")
    release.add_argument("run", metavar="DIR", help="a finished run")
    release.add_argument("--task", metavar="NAME", required=True)
    amount = release.add_mutually_exclusive_group(required=True)
    amount.add_argument("--fraction", type=float, metavar="F", help="this share of them, from 0 to 1")
    amount.add_argument("--threshold", type=float, metavar="T", help="those below this magnitude")

    discard = command("discard", "commands", "drop a run's unfinished tasks and their checkpoints")
    discard.add_argument("run", metavar="DIR", help="a run that has learned at least one task")

    for each in (demo, train, evaluate):
        each.add_argument("--episodes", type=int, metavar="N", help="evaluation episodes per task")
        each.add_argument("--seed", type=int, metavar="N", help="replaces the configured seed")
        each.add_argument("--device", help="cpu, cuda or cuda:N")

    collect = command("collect", "commands", "record policies as a Minari dataset, or a suite of datasets")
    collect.add_argument(
        "policies",
        metavar="POLICY",
        nargs="+",
        help="hopper-medium, walker2d-medium, halfcheetah-medium, scripted (Meta-World's experts), ACTOR.npz "
        "or MODULE:FUNCTION; several take equal shares. Or RECIPES.toml, with --suite",
    )
    collect.add_argument("--out", metavar="DIR", required=True, help="a new folder; a suite's go inside it")
    collect.add_argument("--env", metavar="ID", help="a Gymnasium id; a built-in policy has its own")
    collect.add_argument("--env-kwargs", metavar="JSON", help="the environment's arguments, as an object")
    collect.add_argument("--steps", type=int, metavar="N", help="default: 100000")
    collect.add_argument("--successes", type=int, metavar="N", help="instead, keep N successful episodes")
    collect.add_argument("--noise", type=float, metavar="STD", help="Gaussian noise added to the actions")
    collect.add_argument(
        "--sample", action="store_true", default=None, help="draw from an actor file's own distribution"
    )
    collect.add_argument(
        "--steer",
        action="store_true",
        default=None,
        help="turn a forward-running policy towards Ant-dir's goal",
    )
    collect.add_argument("--seed", type=int, metavar="N", default=0, help="default: %(default)s")
    collect.add_argument("--suite", metavar="NAME", help="the suite of RECIPES.toml to collect")
    collect.add_argument("--actors", metavar="DIR", help="the folder with that suite's .npz actor files")

    report = command("report", "report", "compare runs in one page, sheet or picture")
    report.add_argument(
        "runs", metavar="DIR", nargs="+", help="runs; those that differ only by seed are pooled"
    )
    report.add_argument(
        "--out", metavar="FILE", action="append", help=".html, .csv or .png; repeatable; default: report.html"
    )
    report.add_argument(
        "--reference",
        dest="references",
        metavar="DIR",
        nargs="+",
        action="extend",
        help="runs of one task each, for forward transfer",
    )
    report.add_argument(
        "--unit",
        help="success, normalized, data (%% of its return) or return; default: the first that applies",
    )

    info = command("info", "info", "show versions, devices and the back end of each operator")
    info.add_argument("--check", action="store_true", help="compare every kernel with plain PyTorch")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 2 after a mistake of the user's, and 128 + N after signal N."""
    options = vars(build_parser().parse_args(argv))
    try:
        handler = pkgutil.resolve_name(options.pop("handler"))
        handler(**{key: value for key, value in options.items() if value is not None})
    except UserError as error:
        print(f"maskedrl: error: {error}", file=sys.stderr)
        return 2
    except Stopped as stop:
        print("maskedrl: stopped and saved; train into the same folder to continue", file=sys.stderr)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("maskedrl: interrupted", file=sys.stderr)
        return 130
    return 0
