"""Checks the twelve claims of docs/theory.md, and writes claims.json and a figure for each."""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path

from experiments.correspondence import CLAIMS, Lab
from experiments.plots import save


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.correspondence", description=__doc__
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--only", type=int, nargs="+", choices=sorted(CLAIMS), metavar="N")
    parser.add_argument("--quick", action="store_true", help="fewer samples, and no download")
    parser.add_argument("--model", default=Lab.model, help="the network for claim 11")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    rows = []
    for number in args.only or sorted(CLAIMS):
        started = time.perf_counter()
        title, check = CLAIMS[number]
        parts, figure = check(Lab(args.quick, args.model))
        save(figure, args.out / f"claim-{number}.png")
        closest = max(parts, key=lambda part: part.measured / (part.tolerance or 1))
        rows.append(
            {
                "claim": f"{number}. {title}",
                "measured": closest.measured,
                "tolerance": closest.tolerance,
                "holds": all(part.holds for part in parts),
                "controls_fail": all(part.control_fails for part in parts),
                "parts": [dataclasses.asdict(part) for part in parts],
            }
        )
        print(f"{number}. {title} ({time.perf_counter() - started:.0f} s)")
        print(*(f"    {part}" for part in parts), sep="\n", flush=True)
    (args.out / "claims.json").write_text(json.dumps(rows, indent=1) + "\n")
    return 0 if all(row["holds"] and row["controls_fail"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
